"""Adds up a run's logs as they grow, in memory that does not."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import asdict, fields
from pathlib import Path

from trainfeed.report.records import Video
from trainfeed.rows.notes import ASKED_FOR, LOSING
from trainfeed.rows.totals import EpochSummary
from trainfeed.runtime.json_files import Log, Record

PARTS = ("data_wait_s", "compute_s", "other_s")
_EPOCH_COUNTS = ("trained", "skipped", "dropped", "cut", "damaged", "repeated", "fillers")
_POINTS = 120
_KEPT_VIDEOS = 200
_SHOWN_ROWS, _SHOWN_ASKED_FOR = 50, 10
_SHOWN_EPOCHS = 20
_NOT_SUMMED = ("format_version", "step", "epoch", "time", "first", "slowest_rank", "slowest_forward_rank")


def _numbers(line: Record) -> dict[str, float]:
    return {name: value for name, value in line.items() if isinstance(value, int | float) and name not in _NOT_SUMMED}


class Sums(dict[str, float]):
    """What was never added is 0."""

    def __missing__(self, name: str) -> float:
        return 0


class Tally:
    """Sums, counts and maxima by name. A line need not have every name."""

    def __init__(self) -> None:
        self.lines = 0
        self.sums = Sums()
        self.counts: Counter[str] = Counter()
        self.peaks: dict[str, float] = {}

    def add(self, values: dict[str, float]) -> None:
        self.lines += 1
        for name, value in values.items():
            self.sums[name] += value
            self.counts[name] += 1
            self.peaks[name] = max(value, self.peaks.get(name, value))

    def merge(self, other: "Tally") -> None:
        self.lines += other.lines
        self.counts.update(other.counts)
        for name, peak in other.peaks.items():
            self.sums[name] += other.sums[name]
            self.peaks[name] = max(peak, self.peaks.get(name, peak))

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if self.counts[name] else None


class RankTally:
    """One part of the step, by rank."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self.slowest_steps: Counter[int] = Counter()  # how often each rank was the slowest
        self.lag_s: dict[int, float] = defaultdict(float)  # and by how much it was then behind the mean

    def add_seconds(self, by_rank: list[float]) -> None:
        for rank, seconds in enumerate(by_rank):
            self.seconds[rank] += seconds

    def add_slowest(self, rank: int, lag_s: float) -> None:
        self.slowest_steps[rank] += 1
        self.lag_s[rank] += lag_s


class Series:
    """Means over runs of lines. The runs double in length whenever there are too many to draw."""

    def __init__(self) -> None:
        self._buckets: list[Tally] = []
        self._width = 1

    def add(self, values: dict[str, float]) -> None:
        if len(self._buckets) == _POINTS and self._buckets[-1].lines == self._width:
            for kept, merged in zip(self._buckets[::2], self._buckets[1::2], strict=True):
                kept.merge(merged)
            self._buckets, self._width = self._buckets[::2], self._width * 2
        if not self._buckets or self._buckets[-1].lines == self._width:
            self._buckets.append(Tally())
        self._buckets[-1].add(values)

    def points(self) -> list[dict[str, float]]:
        return [{name: round(b.sums[name] / b.counts[name], 5) for name in b.counts} for b in self._buckets]


class Digest:
    def __init__(self, folder: Path) -> None:
        self._logs = [
            (Log(folder / "steps.jsonl"), self._add_step),
            (Log(folder / "videos.jsonl"), self._add_read),
            (Log(folder / "resources.jsonl"), self._add_resources),
            (Log(folder / "rows.jsonl"), self._add_row),
            (Log(folder / "epochs.jsonl"), self._add_epoch),
        ]
        self.last: Record = {}
        self.all = Tally()
        self.steady = Tally()  # without the first step of each start, which pays for workers and kernels
        self.first_batch_s = 0.0
        self.step_series, self.resource_series = Series(), Series()
        self.vision = Tally()
        self.waits, self.forwards = RankTally(), RankTally()
        self.resources = Tally()
        self.reads = Tally()
        self._videos: dict[str, Video] = {}
        self._read_times: Counter[int] = Counter()  # by quarter octave
        self.rows: Counter[tuple[str, str]] = Counter()  # by action and reason
        self.row_lines: list[Record] = []
        self._asked_for_lines = 0
        self._lost: Counter[int | None] = Counter()  # by epoch; None for preprocessing
        self.epochs = Tally()
        self.last_epochs: deque[EpochSummary] = deque(maxlen=_SHOWN_EPOCHS)

    def update(self) -> "Digest":
        for log, add in self._logs:
            for line in log.new_lines():
                try:
                    add(line)
                except (KeyError, TypeError, ValueError):  # as with a torn line, the rest is still worth reading
                    continue
        return self

    def _add_step(self, line: Record) -> None:
        self.step_series.add({name: float(line[name]) for name in ("step", *PARTS)})
        self.last, numbers = line, _numbers(line)
        self.all.add(numbers)
        if line.get("first"):
            self.first_batch_s += line["data_wait_s"]
            return
        self.steady.add(numbers)
        if "vision_forward_s" in line:
            self.vision.add({name: line[name] for name in ("vision_forward_s", "forward_s")})
        self.waits.add_seconds(line.get("rank_wait_s", []))
        if "slowest_rank" in line:
            self.waits.add_slowest(line["slowest_rank"], line["data_wait_s"] - line["data_wait_mean_s"])
        self.forwards.add_seconds(line.get("rank_forward_s", []))
        if "slowest_forward_rank" in line:
            self.forwards.add_slowest(line["slowest_forward_rank"], line["forward_max_s"] - line["forward_mean_s"])

    def _add_resources(self, line: Record) -> None:
        self.resource_series.add({"step": float(line["step"]), **_numbers(line)})
        self.resources.add(_numbers(line))

    def _add_read(self, line: Record) -> None:
        seconds = line["open_s"] + line["decode_s"] + line["resize_s"]
        self.reads.add({**_numbers(line), "total_s": seconds, "fast_decode_s": line["decode_s"] * line["fast_share"]})
        self._read_times[round(4 * math.log2(max(seconds, 1e-4)))] += 1
        if line["video"] not in self._videos:
            self._videos[line["video"]] = _unread_video(line)
        video = self._videos[line["video"]]
        video["reads"] += 1
        video["total_s"] = round(video["total_s"] + seconds, 6)
        if seconds >= video["slowest_s"]:
            video["slowest_s"] = round(seconds, 6)
            video["open_s"] = line["open_s"]
            video["decode_s"] = line["decode_s"]
            video["resize_s"] = line["resize_s"]
        if len(self._videos) > 2 * _KEPT_VIDEOS:
            self._videos = {video["video"]: video for video in self.slowest_videos(_KEPT_VIDEOS)}

    def _add_row(self, line: Record) -> None:
        self.rows[line["action"], line["reason"]] += line.get("rows", 1)
        if is_a_loss(line["action"], line["reason"]) and not line.get("evaluation"):
            self._lost[line["epoch"]] += 1
        if line["reason"] in ASKED_FOR:  # a random split has thousands of lines, which must not crowd out the rest
            self._asked_for_lines += 1
            if self._asked_for_lines > _SHOWN_ASKED_FOR:
                return
        if len(self.row_lines) < _SHOWN_ROWS:
            self.row_lines.append(line)

    def _add_epoch(self, line: Record) -> None:
        known = {field.name: line[field.name] for field in fields(EpochSummary) if field.name in line}
        epoch = EpochSummary(**known)
        self.epochs.add({name: int(value) for name, value in asdict(epoch).items() if name in _EPOCH_COUNTS})
        self.last_epochs.append(epoch)

    def slowest_videos(self, number: int) -> list[Video]:
        return sorted(self._videos.values(), key=lambda video: -video["slowest_s"])[:number]

    def usual_read_s(self) -> float:
        """The median, to within a tenth."""
        seen = 0
        for octave, number in sorted(self._read_times.items()):
            seen += number
            if 2 * seen >= self.reads.lines:
                return float(2 ** (octave / 4))
        return 0.0

    def lost_rows(self) -> int:
        """In preprocessing, and in the worst epoch."""
        by_epoch = [rows for epoch, rows in self._lost.items() if epoch is not None]
        return self._lost[None] + max(by_epoch, default=0)

    def vision_share(self) -> float | None:
        """Of the forward pass."""
        sums = self.vision.sums
        return sums["vision_forward_s"] / sums["forward_s"] if sums["forward_s"] else None


def is_a_loss(action: str, reason: str) -> bool:
    """Rows that the user chose not to train, such as those held out for evaluation, are not lost."""
    return action in LOSING and reason not in ASKED_FOR


def _unread_video(line: Record) -> Video:
    return Video(
        video=line["video"],
        codec=line["codec"],
        duration_s=line["duration_s"],
        width=line["width"],
        height=line["height"],
        frames=line["frames"],
        reads=0,
        total_s=0.0,
        slowest_s=0.0,
        open_s=0.0,
        decode_s=0.0,
        resize_s=0.0,
    )

"""Adds up a run's logs as they grow, in memory that does not."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from trainfeed.rows.notes import ASKED_FOR
from trainfeed.runtime.json_files import Log, Record

LOGS = ("steps", "videos", "resources", "rows")
PARTS = ("data_wait_s", "compute_s", "other_s")
_POINTS = 120
_KEPT_VIDEOS = 200
_SHOWN_ROWS = 50
_NOT_SUMMED = ("format_version", "step", "epoch", "time", "first", "slowest_rank", "slowest_forward_rank")
_RANK_PARTS = {
    "wait": ("slowest_rank", "data_wait_s", "data_wait_mean_s"),
    "forward": ("slowest_forward_rank", "forward_max_s", "forward_mean_s"),
}


def _numbers(line: Record) -> dict[str, float]:
    return {name: value for name, value in line.items() if isinstance(value, int | float) and name not in _NOT_SUMMED}


class Tally:
    """Sums, counts and maxima by name. A line need not have every name."""

    def __init__(self) -> None:
        self.lines = 0
        self.sums: Any = Counter()
        self.counts: Any = Counter()
        self.peaks: dict[str, float] = {}

    def add(self, values: dict[str, float]) -> None:
        self.lines += 1
        for name, value in values.items():
            self.sums[name] += value
            self.counts[name] += 1
            self.peaks[name] = max(value, self.peaks.get(name, value))

    def mean(self, name: str) -> float | None:
        return self.sums[name] / self.counts[name] if self.counts[name] else None


class Series:
    """Means over runs of lines. The runs double in length whenever there are too many to draw."""

    def __init__(self) -> None:
        self._buckets: list[Tally] = []
        self._width = 1

    def add(self, values: dict[str, float]) -> None:
        if len(self._buckets) == _POINTS and self._buckets[-1].lines == self._width:
            for kept, merged in zip(self._buckets[::2], self._buckets[1::2], strict=True):
                kept.lines += merged.lines
                kept.sums.update(merged.sums)
                kept.counts.update(merged.counts)
            self._buckets, self._width = self._buckets[::2], self._width * 2
        if not self._buckets or self._buckets[-1].lines == self._width:
            self._buckets.append(Tally())
        self._buckets[-1].add(values)

    def points(self) -> list[dict[str, float]]:
        return [{name: round(b.sums[name] / b.counts[name], 5) for name in b.counts} for b in self._buckets]


class Digest:
    def __init__(self, folder: Path) -> None:
        self._logs = {name: Log(folder / f"{name}.jsonl") for name in LOGS}
        self.last: Record = {}
        self.all = Tally()
        self.steady = Tally()  # without the first step of each start, which pays for workers and kernels
        self.first_batch_s = 0.0
        self.step_series, self.resource_series = Series(), Series()
        self.vision = Tally()
        self.by_rank: dict[str, Any] = defaultdict(Counter)  # "wait" and "forward": seconds on each rank
        self.slowest_steps: dict[str, Any] = defaultdict(Counter)  # how often each rank was the slowest
        self.lag: dict[str, Any] = defaultdict(Counter)  # and by how much it was then behind the mean
        self.resources = Tally()
        self.reads = Tally()
        self._videos: dict[str, Record] = {}
        self._read_times: Any = Counter()  # by quarter octave
        self.rows: Any = Counter()  # by action and reason
        self.row_lines: list[Record] = []
        self._lost: Any = Counter()  # by epoch

    def update(self) -> "Digest":
        for name, log in self._logs.items():
            add = getattr(self, f"_add_{name}")
            for line in log.new_lines():
                try:
                    add(line)
                except (KeyError, TypeError, ValueError):  # as with a torn line, the rest is still worth reading
                    continue
        return self

    def _add_steps(self, line: Record) -> None:
        self.step_series.add({name: float(line[name]) for name in ("step", *PARTS)})
        self.last, numbers = line, _numbers(line)
        self.all.add(numbers)
        if line.get("first"):
            self.first_batch_s += line["data_wait_s"]
            return
        self.steady.add(numbers)
        if "vision_forward_s" in line:
            self.vision.add({name: line[name] for name in ("vision_forward_s", "forward_s")})
        for part, (rank, most, mean) in _RANK_PARTS.items():
            self.by_rank[part].update(dict(enumerate(line.get(f"rank_{part}_s", ()))))
            if rank in line:
                self.slowest_steps[part][line[rank]] += 1
                self.lag[part][line[rank]] += line[most] - line[mean]

    def _add_resources(self, line: Record) -> None:
        self.resource_series.add({"step": float(line["step"]), **_numbers(line)})
        self.resources.add(_numbers(line))

    def _add_videos(self, line: Record) -> None:
        seconds = line["open_s"] + line["decode_s"] + line["resize_s"]
        self.reads.add({**_numbers(line), "total_s": seconds, "fast_decode_s": line["decode_s"] * line["fast_share"]})
        self._read_times[round(4 * math.log2(max(seconds, 1e-4)))] += 1
        about = {name: line[name] for name in ("video", "codec", "duration_s", "width", "height", "frames")}
        video = self._videos.setdefault(line["video"], {**about, "reads": 0, "total_s": 0.0, "slowest_s": 0.0})
        video.update(reads=video["reads"] + 1, total_s=round(video["total_s"] + seconds, 6))
        if seconds >= video["slowest_s"]:
            video.update(
                slowest_s=round(seconds, 6), **{name: line[name] for name in ("open_s", "decode_s", "resize_s")}
            )
        if len(self._videos) > 2 * _KEPT_VIDEOS:
            self._videos = {video["video"]: video for video in self.slowest_videos(_KEPT_VIDEOS)}

    def _add_rows(self, line: Record) -> None:
        self.rows[line["action"], line["reason"]] += line.get("rows", 1)
        if line["action"] in ("dropped", "skipped") and line["reason"] not in ASKED_FOR and not line.get("evaluation"):
            self._lost[line["epoch"]] += 1
        if len(self.row_lines) < _SHOWN_ROWS:
            self.row_lines.append(line)

    def slowest_videos(self, number: int) -> list[Record]:
        return sorted(self._videos.values(), key=lambda video: -video["slowest_s"])[:number]

    def usual_read_s(self) -> float:
        """The median, to within a tenth."""
        seen = 0
        for octave, number in sorted(self._read_times.items()):
            if 2 * (seen := seen + number) >= self.reads.lines:
                return float(2 ** (octave / 4))
        return 0.0

    def lost_rows(self) -> int:
        """In preprocessing, and in the worst epoch."""
        return int(self._lost[None] + max((n for epoch, n in self._lost.items() if epoch is not None), default=0))

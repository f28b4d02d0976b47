"""Adds up a run's logs as they grow, in a bounded amount of memory."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from trainfeed.report.tallies import Marks, MemoryTrend, RankTally, Series, Tally
from trainfeed.row_losses.analysis import RowAnalysis
from trainfeed.rows.events import ASKED_FOR, CUTS_MEDIA, NOT_TRAINED, OVER_LENGTH
from trainfeed.rows.totals import TRAINING, EpochSummary
from trainfeed.runtime.json_files import JsonLinesLog, Record

PARTS = ("data_wait_s", "compute_s", "other_s")
_EPOCH_COUNTS = ("trained", "skipped", "dropped", "cut", "fitted", "damaged", "repeated", "fillers")
_SPLIT_COUNTS = ("used", "skipped", "dropped", "cut", "fitted", "damaged")
_KEPT_VIDEOS = 200
_SHOWN_ROWS, _SHOWN_ASKED_FOR = 50, 10
_SHOWN_EPOCHS = 20
_NOT_SUMMED = {
    *("format_version", "step", "epoch", "time", "first"),
    *("slowest_rank", "slowest_forward_rank", "rank", "pid"),
}


def _numbers(line: Record) -> dict[str, float]:
    return {name: value for name, value in line.items() if isinstance(value, (int, float)) and name not in _NOT_SUMMED}


class RowGroup(NamedTuple):
    """The lines of rows.jsonl that are counted together."""

    split: str
    action: str
    reason: str
    every_epoch: bool  # preprocessing did it to training rows, so one line stands for all epochs


class Digest:
    """The running totals of a run's logs, from which the findings and the summary are made."""

    def __init__(self, folder: Path) -> None:
        self._logs = [
            (JsonLinesLog(folder / "steps.jsonl"), self._add_step),
            (JsonLinesLog(folder / "videos.jsonl"), self._add_read),
            (JsonLinesLog(folder / "resources.jsonl"), self._add_resources),
            (JsonLinesLog(folder / "rows.jsonl"), self._add_row),
            (JsonLinesLog(folder / "epochs.jsonl"), self._add_epoch),
            (JsonLinesLog(folder / "losses.jsonl"), self._add_loss),
            (JsonLinesLog(folder / "splits.jsonl"), self._add_split),
        ]
        self.row_analysis = RowAnalysis(folder)
        self.bad_rows: dict[str | None, set[object]] = defaultdict(set)  # of training, by file
        self.last: Record = {}
        self.all = Tally()
        self.steady = Tally()  # without the first step of each start, which pays for workers and kernels
        self.pace = Tally()  # the same, of the latest start alone
        self.idle = Tally()  # what the steady steps lost to ranks that were not even
        self.first_batch_s = 0.0
        self.latest_time = 0.0  # of any line
        self.marks = {"epoch_ends": Marks(), "saves": Marks(), "not_finite": Marks()}
        self.losses: dict[str, Series] = defaultdict(Series)  # "loss", "eval_loss" and each "eval_SET_loss"
        self.last_losses: dict[str, float | None] = {}
        self.step_series, self.resource_series = Series(), Series()
        self.vision = Tally()
        self.waits, self.forwards = RankTally(), RankTally()
        self.resources = Tally()
        self.last_resources: Record = {}
        self.memory = MemoryTrend()
        self.reads = Tally()
        self._videos: dict[str, Record] = {}
        self._read_times: Counter[int] = Counter()  # by quarter octave
        self.rows: Counter[RowGroup] = Counter()
        self._evaluation_rows: set[str] = set()
        self.splits: dict[str, Record] = {}  # the latest evaluation or prediction of each
        self.row_lines: list[Record] = []
        self._asked_for_lines = 0
        self._lost: dict[int | None, Counter[RowGroup]] = defaultdict(Counter)  # by epoch; None for preprocessing
        self._too_long: Counter[int | None] = Counter()  # likewise
        self.epochs = Tally()
        self.last_epochs: deque[EpochSummary] = deque(maxlen=_SHOWN_EPOCHS)

    def update(self, is_running: bool = False) -> "Digest":
        """Add what was written since the last call, and return this digest. A running job may put off the slow part."""
        self.row_analysis.update(may_put_off=is_running)
        for log, add in self._logs:
            for line in log.new_lines():
                try:
                    add(line)
                except (LookupError, TypeError, ValueError, ArithmeticError):  # the other lines are still worth reading
                    continue
        return self

    def _add_step(self, line: Record) -> None:
        point = {name: float(line[name]) for name in ("step", *PARTS)}
        self.step_series.add({**point, "tokens": float(line.get("tokens", 0))})
        self.last, numbers = line, _numbers(line)
        numbers.setdefault("computed_tokens", numbers.get("padded_tokens", 0))
        self.latest_time = max(self.latest_time, line.get("time", 0))
        self.all.add(numbers)
        if "save_s" in line:
            self.marks["saves"].add(line["step"])
        if line.get("first"):
            self.first_batch_s += line["data_wait_s"]
            self.pace = Tally()
            return
        self.steady.add(numbers)
        self.pace.add({"wall_s": line["wall_s"]})
        if "vision_forward_s" in line:
            self.vision.add({name: line[name] for name in ("vision_forward_s", "forward_s")})
        self.waits.add_seconds(line.get("rank_wait_s", []))
        if "slowest_rank" in line:
            self.waits.add_slowest(line["slowest_rank"], line["data_wait_s"] - line["data_wait_mean_s"])
        self.forwards.add_seconds(line.get("rank_forward_s", []))
        if "slowest_forward_rank" in line:
            # A rank that has more tokens than the others is not slow for taking longer.
            expected_s = line["forward_mean_s"] / (1 - line.get("uneven_ranks", 0))
            self.forwards.add_slowest(line["slowest_forward_rank"], max(line["forward_max_s"] - expected_s, 0))
        self._add_idle(line)

    def _add_idle(self, line: Record) -> None:
        """Add the seconds for which a mean rank was idle in the micro-batches, by each measure that the line has."""
        shares: Record = {name: line[name] for name in ("uneven_ranks", "uneven_passes") if name in line}
        if line.get("forward_max_s"):
            shares["timed"] = 1 - line["forward_mean_s"] / line["forward_max_s"]
        if shares:
            micro_batches_s = line.get("update_s", line["compute_s"]) - line.get("optimizer_s", 0)
            self.idle.add({name: share * micro_batches_s for name, share in shares.items()})

    def _add_loss(self, line: Record) -> None:
        for name in (name for name in line if name.endswith("loss")):
            if line[name] is None:
                self.marks["not_finite"].add(line["step"])
            else:
                self.losses[name].add({"step": float(line["step"]), "loss": float(line[name])})
            self.last_losses[name] = line[name]

    def _add_resources(self, line: Record) -> None:
        self.resource_series.add({"step": float(line["step"]), **_numbers(line)})
        self.resources.add(_numbers(line))
        self.last_resources, self.latest_time = line, max(self.latest_time, line.get("time", 0))
        if line.get("first"):
            self.memory = MemoryTrend()
        if "memory_free_gib" in line:
            self.memory.add(line["step"], line["time"], line["memory_free_gib"])

    def _add_read(self, line: Record) -> None:
        seconds = line["open_s"] + line["decode_s"] + line["resize_s"]
        self.reads.add({**_numbers(line), "total_s": seconds, "fast_decode_s": line["decode_s"] * line["fast_share"]})
        self._read_times[round(4 * math.log2(max(seconds, 1e-4)))] += 1
        if line["video"] not in self._videos:
            about = {name: line[name] for name in ("video", "codec", "duration_s", "width", "height", "frames")}
            self._videos[line["video"]] = {**about, "reads": 0, "total_s": 0.0, "slowest_s": -math.inf}
        video = self._videos[line["video"]]
        video["reads"] += 1
        video["total_s"] = round(video["total_s"] + seconds, 6)
        if seconds >= video["slowest_s"]:
            video["slowest_s"] = round(seconds, 6)
            video.update({name: line[name] for name in ("open_s", "decode_s", "resize_s")})  # of the slowest read
        if len(self._videos) > 2 * _KEPT_VIDEOS:
            self._videos = {video["video"]: video for video in self.slowest_videos(_KEPT_VIDEOS)}

    def _add_row(self, line: Record) -> None:
        split = line.get("split", "eval") if line.get("evaluation") else TRAINING
        group = RowGroup(split, line["action"], line["reason"], split == TRAINING and line["epoch"] is None)
        if split != TRAINING:  # a resumed run logs these rows again
            key = str([group, *(line.get(name) for name in ("file", "row", "excerpt", "media"))])
            if key in self._evaluation_rows:
                return
            self._evaluation_rows.add(key)
        self.rows[group] += line.get("rows", 1)
        # Rows that the user chose not to train, such as held-out ones, are not lost.
        if split == TRAINING and line["action"] in NOT_TRAINED and line["reason"] not in ASKED_FOR:
            self._lost[line["epoch"]][group] += 1
            if line.get("bad"):
                self.bad_rows[line["file"]].add(line["row"] or line.get("excerpt"))
        if split == TRAINING and line["reason"] in (OVER_LENGTH, CUTS_MEDIA):
            self._too_long[line["epoch"]] += 1
        if line["reason"] in ASKED_FOR:  # a random split has thousands of lines, which must not crowd out the rest
            self._asked_for_lines += 1
            if self._asked_for_lines > _SHOWN_ASKED_FOR:
                return
        if len(self.row_lines) < _SHOWN_ROWS:
            self.row_lines.append({**line, "split": split})

    def _add_split(self, line: Record) -> None:
        counts = {name: int(line.get(name, 0)) for name in _SPLIT_COUNTS}
        self.splits[line["split"]] = {"step": line["step"], "rows_in_files": line.get("rows_in_files"), "rows": counts}

    def _add_epoch(self, line: Record) -> None:
        known = {field.name: line[field.name] for field in fields(EpochSummary) if field.name in line}
        epoch = EpochSummary(**known)
        counts = {name: float(getattr(epoch, name)) for name in _EPOCH_COUNTS}
        if self.last_epochs and self.last_epochs[-1].epoch == epoch.epoch and not epoch.since_resume:
            # The run had stopped within this epoch. The new line includes what was done before that.
            replaced = self.last_epochs.pop()
            counts = {name: rows - getattr(replaced, name) for name, rows in counts.items()}
            self.epochs.lines -= 1
        self.epochs.add(counts)
        self.last_epochs.append(epoch)
        if epoch.is_whole:
            self.marks["epoch_ends"].add(line["step"])

    def slowest_videos(self, number: int) -> list[Record]:
        """Return the videos with the slowest single reads, slowest first."""
        return sorted(self._videos.values(), key=lambda video: -video["slowest_s"])[:number]

    def usual_read_s(self) -> float:
        """Return the median time of a video read, to within a tenth."""
        seen = 0
        for octave, number in sorted(self._read_times.items()):
            seen += number
            if 2 * seen >= self.reads.lines:
                return float(2 ** (octave / 4))
        return 0.0

    def lost_rows(self) -> tuple[int | None, Counter[RowGroup]]:
        """Return the epoch that lost the most training rows, and those rows. It is None if all lost the same."""
        by_epoch = {epoch: rows for epoch, rows in self._lost.items() if epoch is not None}
        worst = max(by_epoch, key=lambda epoch: by_epoch[epoch].total(), default=None)
        return worst, self._lost[None] + (Counter() if worst is None else by_epoch[worst])

    def long_rows(self) -> int:
        """Return how many rows of one epoch a length limit cut, or kept from training."""
        in_worst_epoch = max((rows for epoch, rows in self._too_long.items() if epoch is not None), default=0)
        return self._too_long[None] + in_worst_epoch

    def vision_share(self) -> float | None:
        """Return the vision tower's share of the forward pass, or None if it was not timed."""
        sums = self.vision.sums
        return sums["vision_forward_s"] / sums["forward_s"] if sums["forward_s"] else None

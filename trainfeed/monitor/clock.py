"""Splits wall time into data wait, compute and other, step by step."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from trainfeed.feed.window import Sums
from trainfeed.runtime.json_files import Record

_LISTED_RANKS = 64
_COUNTS = ("samples", "tokens", "padded_tokens")


class StepClock:
    """A step's wall time runs from the close of the one before, so that nothing falls between two steps."""

    def __init__(self) -> None:
        self.line: Record | None = None  # the step that has ended, while logging, evaluation and saving go on
        self._closed_at = self._fetch_began = self._fetch_ended = time.perf_counter()
        self._fetched: Record = {}
        self._others: dict[str, float] = {}
        self._is_first = True
        self._unlogged: Any = Counter()
        self._rank_waits: Any = Counter()

    def begin_fetch(self) -> None:
        self._fetch_began = time.perf_counter()

    def end_fetch(self, waits: Sequence[float], totals: Sums, is_interleaved: bool) -> None:
        """Call once every rank has its batches: at the end of the step, if it fetches them as it computes."""
        self._fetch_ended = time.perf_counter()
        # What a rank waited while this one was still saving or logging held nobody up.
        wait = min(max(waits), self._fetch_ended - self._fetch_began)
        if is_interleaved:
            self._fetch_ended = self._fetch_began + wait
        self._fetched = {
            "data_wait_s": wait,
            "data_wait_mean_s": min(fmean(waits), wait),
            "slowest_rank": _slowest(waits),
            "build_s": totals.build_s / len(waits),
            **{name: round(getattr(totals, name)) for name in _COUNTS},
            **_by_rank("rank_wait_s", waits),
        }

    def end_step(self, step: int, epoch: float | None, parts: Mapping[str, float], forwards: Sequence[float]) -> None:
        """Call once the device is idle."""
        compute = time.perf_counter() - self._fetch_ended
        self.line = line = {"step": step, "epoch": epoch, "compute_s": compute, **self._fetched, **parts}
        if len(forwards) > 1:
            line.update(
                forward_max_s=max(forwards), forward_mean_s=fmean(forwards), **_by_rank("rank_forward_s", forwards)
            )
            line["slowest_forward_rank"] = _slowest(forwards)
        self._unlogged.update({name: line[name] for name in ("data_wait_s", "data_wait_mean_s", "compute_s", *_COUNTS)})
        self._unlogged["steps"] += 1
        self._rank_waits[line["slowest_rank"]] += line["data_wait_s"]

    def add_other(self, name: str, seconds: float) -> None:
        self._others[name] = self._others.get(name, 0.0) + seconds

    def close(self) -> Record | None:
        """The finished line of steps.jsonl, if a step has ended since the last call."""
        line, self.line, now = self.line, None, time.perf_counter()
        if line is None:
            return None
        wall, self._closed_at = now - self._closed_at, now
        line["other_s"] = wall - line["data_wait_s"] - line["compute_s"]
        line.update(self._others, wall_s=wall, samples_per_s=line["samples"] / wall, tokens_per_s=line["tokens"] / wall)
        line["padding_share"] = 1 - line["tokens"] / line["padded_tokens"] if line["padded_tokens"] else 0.0
        line.update(time=time.time(), **({"first": True} if self._is_first else {}))
        self._others, self._is_first = {}, False
        self._unlogged["other_s"] += line["other_s"]
        return {name: round(value, 6) if isinstance(value, float) else value for name, value in line.items()}

    def averages(self) -> dict[str, float]:
        """Per step, since the last call. A step logs before it saves, so its other time shows in the next entry."""
        sums, self._unlogged = self._unlogged, Counter()
        waits, self._rank_waits = self._rank_waits, Counter()
        if not sums["steps"]:
            return {}
        wall = sums["data_wait_s"] + sums["compute_s"] + sums["other_s"]
        figures = {name: sums[name] / sums["steps"] for name in ("data_wait_s", "compute_s", "other_s")}
        figures.update(samples_per_s=sums["samples"] / wall, tokens_per_s=sums["tokens"] / wall)
        if self.line and "forward_max_s" in self.line:
            figures["data_wait_mean_s"] = sums["data_wait_mean_s"] / sums["steps"]
            figures["slowest_rank"] = waits.most_common(1)[0][0]
        return {name: round(value, 4) for name, value in figures.items()}


def _slowest(seconds: Sequence[float]) -> int:
    return max(range(len(seconds)), key=seconds.__getitem__)


def _by_rank(name: str, seconds: Sequence[float]) -> Record:
    return {name: [round(value, 4) for value in seconds]} if 1 < len(seconds) <= _LISTED_RANKS else {}

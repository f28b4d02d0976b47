"""Adds up a log's lines, in memory that does not grow with their number: sums, chart points and trends."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from trainfeed.runtime.json_files import Record

_POINTS = 120
_MARKS = 60
_RECENT = 120  # memory samples: 10 minutes
_PARTS = 6
_LEAST_S, _LEAST_FALL_GIB = 60, 0.1
_STEADY = 1 / 3  # of the mean fall, which each part must show
_REACH = 100  # a fall is carried forward for at most this many times its length


class RunningSums(dict[str, float]):
    """Sums by name. A name that was never added gives 0."""

    def __missing__(self, name: str) -> float:
        return 0


class Tally:
    """Keeps sums, counts, minima and maxima by name. A line need not have every name."""

    def __init__(self) -> None:
        self.lines = 0
        self.sums = RunningSums()
        self.counts: dict[str, int] = defaultdict(int)
        self.lows: dict[str, float] = {}
        self.peaks: dict[str, float] = {}

    def add(self, values: dict[str, float]) -> None:
        """Add the values of one line."""
        self.lines += 1
        sums, counts, lows, peaks = self.sums, self.counts, self.lows, self.peaks
        for name, value in values.items():
            sums[name] += value
            counts[name] += 1
            if name not in peaks:
                lows[name] = peaks[name] = value
            elif value > peaks[name]:
                peaks[name] = value
            elif value < lows[name]:
                lows[name] = value

    def merge(self, other: "Tally") -> None:
        """Add all the lines of another tally."""
        self.lines += other.lines
        for name, peak in other.peaks.items():
            self.sums[name] += other.sums[name]
            self.counts[name] += other.counts[name]
            self.lows[name] = min(other.lows[name], self.lows.get(name, peak))
            self.peaks[name] = max(peak, self.peaks.get(name, peak))

    def mean(self, name: str) -> float | None:
        """Return the mean over the lines that have this name, or None if none has it."""
        return self.sums[name] / self.counts[name] if name in self.peaks else None


class RankTally:
    """Adds up the time of one part of the step, by rank."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self.slowest_steps: Counter[int] = Counter()  # how often each rank was the slowest
        self.lag_s: dict[int, float] = defaultdict(float)  # and by how much it was then behind the mean

    def add_seconds(self, by_rank: list[float]) -> None:
        """Add each rank's time in one step."""
        for rank, seconds in enumerate(by_rank):
            self.seconds[rank] += seconds

    def add_slowest(self, rank: int, lag_s: float) -> None:
        """Record which rank was the slowest in a step, and by how much."""
        self.slowest_steps[rank] += 1
        self.lag_s[rank] += lag_s


class Series:
    """Keeps a chart's points, each a tally of consecutive lines. Pairs merge when there are too many to draw."""

    def __init__(self) -> None:
        self.buckets: list[Tally] = []
        self._width = 1

    def add(self, values: dict[str, float]) -> None:
        """Add the values of one line."""
        if len(self.buckets) == _POINTS and self.buckets[-1].lines == self._width:
            for kept, merged in zip(self.buckets[::2], self.buckets[1::2], strict=True):
                kept.merge(merged)
            self.buckets, self._width = self.buckets[::2], self._width * 2
        if not self.buckets or self.buckets[-1].lines == self._width:
            self.buckets.append(Tally())
        self.buckets[-1].add(values)

    def points(self, spread_of: str | None = None) -> list[dict[str, float]]:
        """Return each point's means. With `spread_of`, add that field's "low" and "peak": a mean hides a spike."""
        points = []
        for bucket in self.buckets:
            point = {name: round(bucket.sums[name] / bucket.counts[name], 5) for name in bucket.peaks}
            if spread_of:
                point.update(low=bucket.lows[spread_of], peak=bucket.peaks[spread_of])
            points.append(point)
        return points


class Marks:
    """Keeps the steps at which something happened: all, or every second, fourth and so on once there are too many."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.every = 1
        self.count = 0
        self.last: int | None = None

    def add(self, step: int) -> None:
        """Record that it happened at this step."""
        self.count, self.last = self.count + 1, step
        if self.count % self.every:
            return
        self.steps.append(step)
        if len(self.steps) > _MARKS:
            self.steps, self.every = self.steps[1::2], self.every * 2

    def as_record(self) -> Record:
        """Return the marks as summary.json stores them."""
        return {"count": self.count, "every": self.every, "steps": list(self.steps)}


class _MemorySample(NamedTuple):
    time: float
    free_gib: float


class MemoryFall(NamedTuple):
    """A steady fall in free memory."""

    before_gib: float
    now_gib: float
    over_s: float

    @property
    def left_s(self) -> float:
        """Return the seconds until no memory is free, at this rate."""
        return self.now_gib / (self.before_gib - self.now_gib) * self.over_s


class MemoryTrend:
    """Tracks free memory since the run last started. It follows the lowest readings, since those kill a run."""

    def __init__(self) -> None:
        self._all = Series()
        self._recent: deque[_MemorySample] = deque(maxlen=_RECENT)
        self._first_step: int | None = None

    def add(self, step: int, time: float, free_gib: float) -> None:
        """Add a reading. Those of the first step are ignored."""
        if self._first_step is None:
            self._first_step = step
        if step > self._first_step:  # until then, workers start and queues fill
            self._all.add({"time": time, "free": free_gib})
            self._recent.append(_MemorySample(time, free_gib))

    def fall(self) -> MemoryFall | None:
        """Return a steady fall, if any. The last minutes show a fast leak, and the run's second half a slow one."""
        overall = [_MemorySample(bucket.peaks["time"], bucket.lows["free"]) for bucket in self._all.buckets]
        recent = list(self._recent)
        for samples in (recent[len(recent) // 2 :], recent, overall[len(overall) // 2 :]):
            fall = _steady_fall(samples)
            if fall is None:
                continue
            # Memory that workers gather comes back as each epoch ends, so half of the fall must be a new low.
            earlier = [sample.free_gib for sample in overall if sample.time < samples[0].time]
            if min(earlier, default=fall.before_gib) >= (fall.before_gib + fall.now_gib) / 2:
                return fall
        return None


def _steady_fall(samples: Sequence[_MemorySample]) -> MemoryFall | None:
    """Return the fall over the samples, or None if memory has levelled off or fell all at once."""
    size = len(samples) // _PARTS
    if not size:
        return None
    parts = [samples[start : start + size] for start in range(len(samples) % _PARTS, len(samples), size)]
    lows = [min(sample.free_gib for sample in part) for part in parts]
    fall = MemoryFall(lows[0], lows[-1], parts[-1][-1].time - parts[0][-1].time)
    if fall.over_s < _LEAST_S or fall.before_gib - fall.now_gib < _LEAST_FALL_GIB:
        return None
    least = _STEADY * (fall.before_gib - fall.now_gib) / (_PARTS - 1)
    is_steady = all(before - after >= least for before, after in itertools.pairwise(lows))
    return fall if is_steady and fall.left_s <= _REACH * fall.over_s else None

"""Detects that a node's free memory keeps falling, and estimates when it will run out."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from trainfeed.report.tallies import Series

_RECENT = 120  # samples: 10 minutes
_PARTS = 6
_LEAST_S, _LEAST_FALL_GIB = 60, 0.1
_STEADY = 1 / 3  # of the mean fall, which each part must show
_REACH = 100  # a fall is carried forward for at most this many times its length


class _Sample(NamedTuple):
    time: float
    free_gib: float


class Fall(NamedTuple):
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
        self._recent: deque[_Sample] = deque(maxlen=_RECENT)
        self._first_step: int | None = None

    def add(self, step: int, time: float, free_gib: float) -> None:
        """Add a reading. Those of the first step are ignored."""
        if self._first_step is None:
            self._first_step = step
        if step > self._first_step:  # until then, workers start and queues fill
            self._all.add({"time": time, "free": free_gib})
            self._recent.append(_Sample(time, free_gib))

    def fall(self) -> Fall | None:
        """Return a steady fall, if any. The last minutes show a fast leak, and the run's second half a slow one."""
        overall = [_Sample(bucket.peaks["time"], bucket.lows["free"]) for bucket in self._all.buckets]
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


def _steady_fall(samples: Sequence[_Sample]) -> Fall | None:
    """Return the fall over the samples, or None if memory has levelled off or fell all at once."""
    size = len(samples) // _PARTS
    if not size:
        return None
    parts = [samples[start : start + size] for start in range(len(samples) % _PARTS, len(samples), size)]
    lows = [min(sample.free_gib for sample in part) for part in parts]
    fall = Fall(lows[0], lows[-1], parts[-1][-1].time - parts[0][-1].time)
    if fall.over_s < _LEAST_S or fall.before_gib - fall.now_gib < _LEAST_FALL_GIB:
        return None
    least = _STEADY * (fall.before_gib - fall.now_gib) / (_PARTS - 1)
    is_steady = all(before - after >= least for before, after in itertools.pairwise(lows))
    return fall if is_steady and fall.left_s <= _REACH * fall.over_s else None

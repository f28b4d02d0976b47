"""Whether a node's free memory keeps falling, and when it would be gone."""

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
    before_gib: float
    now_gib: float
    over_s: float

    @property
    def left_s(self) -> float:
        return self.now_gib / (self.before_gib - self.now_gib) * self.over_s


class MemoryTrend:
    """Of one start of a run. It follows the lowest readings, since those are what kills."""

    def __init__(self) -> None:
        self._whole = Series()
        self._recent: deque[_Sample] = deque(maxlen=_RECENT)
        self._first_step: int | None = None

    def add(self, step: int, time: float, free_gib: float) -> None:
        if self._first_step is None:
            self._first_step = step
        if step > self._first_step:  # until then, workers start and queues fill
            self._whole.add({"time": time, "free": free_gib})
            self._recent.append(_Sample(time, free_gib))

    def fall(self) -> Fall | None:
        """The last minutes show a fast leak, and the run's second half a slow one."""
        whole = [_Sample(bucket.peaks["time"], bucket.lows["free"]) for bucket in self._whole.buckets]
        recent = list(self._recent)
        for samples in (recent[len(recent) // 2 :], recent, whole[len(whole) // 2 :]):
            fall = _steady_fall(samples)
            if fall is None:
                continue
            # Memory that workers gather comes back as each epoch ends, so half of the fall must be new ground.
            earlier = [sample.free_gib for sample in whole if sample.time < samples[0].time]
            if min(earlier, default=fall.before_gib) >= (fall.before_gib + fall.now_gib) / 2:
                return fall
        return None


def _steady_fall(samples: Sequence[_Sample]) -> Fall | None:
    """None for memory that has levelled off, or that fell in a single step."""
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

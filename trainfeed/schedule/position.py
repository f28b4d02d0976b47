"""Measures a run's progress in samples and not in steps, so that it can resume with other ranks or batch sizes."""

import base64
import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]  # how often each sample, or each row, has been drawn in this epoch
Order = NDArray[np.int64]


@dataclass(frozen=True)
class Geometry:
    """Describes how the samples of a step are split among ranks and micro-batches."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def step_samples(self) -> int:
        return self.ranks * self.batch_size * self.accumulation


@dataclass(frozen=True)
class Curve:
    """Maps progress to the steps of the learning rate's schedule, which are those of the run's first start."""

    steps_per_epoch: int
    step_share: float  # of an epoch's samples, in one full step

    def span(self, epochs: float) -> int:
        """Return the number of steps in this many epochs."""
        return math.ceil(epochs * self.steps_per_epoch)

    def point(self, epoch: int, share_done: float) -> float:
        """Return the step at which the first start would have been this far. `epoch` counts from 0."""
        within = self.steps_per_epoch if share_done >= 1 else min(share_done / self.step_share, self.steps_per_epoch)
        return epoch * self.steps_per_epoch + round(within, 9)


def done_first(order: Order, done: Counts) -> Order:
    """Move the samples that are done to the front. The others keep their order."""
    is_done = among_first(order, done[order])
    return np.concatenate([order[is_done], order[~is_done]])


def among_first(values: Order, counts: Counts) -> NDArray[np.bool_]:
    """Return, for each of `values`, whether it is among the first `counts` occurrences of that value."""
    by_value = np.argsort(values, kind="stable")
    ordered = values[by_value]
    earlier = np.empty(len(values), np.int64)
    earlier[by_value] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return earlier < counts


def pack_counts(counts: Counts) -> str:
    """Encode counts as compact text. Counts of 0 and 1 take a little over one bit each."""
    planes = [np.packbits(counts >> bit & 1) for bit in range(int(counts.max(initial=0)).bit_length())]
    return base64.b64encode(zlib.compress(b"".join(plane.tobytes() for plane in planes))).decode()


def unpack_counts(text: str, size: int) -> Counts:
    """Decode the text of `pack_counts`. Raise ValueError if it does not hold `size` counts."""
    try:
        data = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    except zlib.error as error:
        raise ValueError(error) from None
    counts = np.zeros(size, np.int64)
    for bit, plane in enumerate(data.reshape(-1, max(math.ceil(size / 8), 1))):
        counts += np.unpackbits(plane, count=size).astype(np.int64) << bit
    return counts

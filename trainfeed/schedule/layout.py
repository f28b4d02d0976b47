"""Computes how the samples of one epoch are split into batches on each rank."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.int64]  # a number for each place of a step: by micro-batch, by rank, and by place in the batch
EMPTY = -1


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


@dataclass(frozen=True)
class Layout:
    """Describes an epoch's batches. Positions index its shuffled order; those from `samples` on even out the ranks."""

    samples: int
    ranks: int
    batch_size: int
    drop_last: bool
    strided: bool = False  # ms-swift gives one sample to each rank in turn; accelerate gives whole batches

    @property
    def slots(self) -> int:
        """Return the number of places in all batches of all ranks, after padding or dropping."""
        whole_round = self.ranks * self.batch_size
        if self.drop_last:
            return self.samples // whole_round * whole_round
        unit = self.ranks if self.strided or self.ranks == 1 else whole_round
        return ceil_div(self.samples, unit) * unit

    @property
    def batches(self) -> int:
        """Return the number of batches on each rank."""
        return ceil_div(self.slots, self.ranks * self.batch_size)

    @property
    def padding(self) -> int:
        return max(self.slots - self.samples, 0)

    @property
    def dropped(self) -> int:
        return max(self.samples - self.slots, 0)

    def positions(self, first_batch: int, micro_batches: int, done: int = 0) -> Grid:
        """Return a step's positions. A place is EMPTY after the epoch's end, and in the `done` that a resume skips."""
        micro_batches, whole_round = min(micro_batches, self.batches - first_batch), self.ranks * self.batch_size
        flat = np.arange(first_batch * whole_round, (first_batch + micro_batches) * whole_round)
        flat[(flat < done) | (flat >= self.slots)] = EMPTY
        if self.strided:
            return flat.reshape(micro_batches, self.batch_size, self.ranks).transpose(0, 2, 1)
        return flat.reshape(micro_batches, self.ranks, self.batch_size)

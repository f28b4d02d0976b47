"""How one epoch's samples fall into batches on each rank. Pure arithmetic."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.int64]  # a number for each place of a step: by pass, by rank, and by place in the batch
EMPTY = -1


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


@dataclass(frozen=True)
class Layout:
    """Positions count through the epoch's shuffled order. Those from `samples` on only even out the ranks."""

    samples: int
    ranks: int
    batch_size: int
    drop_last: bool
    strided: bool = False  # ms-swift deals one sample to each rank in turn; accelerate deals whole batches

    @property
    def slots(self) -> int:
        whole_round = self.ranks * self.batch_size
        if self.drop_last:
            return self.samples // whole_round * whole_round
        unit = self.ranks if self.strided or self.ranks == 1 else whole_round
        return ceil_div(self.samples, unit) * unit

    @property
    def batches(self) -> int:
        """Per rank."""
        return ceil_div(self.slots, self.ranks * self.batch_size)

    @property
    def padding(self) -> int:
        return max(self.slots - self.samples, 0)

    @property
    def dropped(self) -> int:
        return max(self.samples - self.slots, 0)

    def positions(self, first_batch: int, passes: int, done: int = 0) -> Grid:
        """Of a step. A place is EMPTY past the epoch's end, and among the first `done`, which a resume passes over."""
        passes, whole_round = min(passes, self.batches - first_batch), self.ranks * self.batch_size
        flat = np.arange(first_batch * whole_round, (first_batch + passes) * whole_round)
        flat[(flat < done) | (flat >= self.slots)] = EMPTY
        if self.strided:
            return flat.reshape(passes, self.batch_size, self.ranks).transpose(0, 2, 1)
        return flat.reshape(passes, self.ranks, self.batch_size)

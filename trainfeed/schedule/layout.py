"""Computes how the samples of one epoch are split into batches on each rank, and into rounds for GRPO and GKD."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainfeed.runtime.console import count

Grid = NDArray[np.int64]  # a number for each slot of a step: by micro-batch, by rank, and by slot in the batch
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
        """Return the number of slots in all batches of all ranks, after padding or dropping."""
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
        """Return a step's positions. A slot is EMPTY after the epoch's end, and in the `done` that a resume skips."""
        micro_batches, whole_round = min(micro_batches, self.batches - first_batch), self.ranks * self.batch_size
        flat = np.arange(first_batch * whole_round, (first_batch + micro_batches) * whole_round)
        flat[(flat < done) | (flat >= self.slots)] = EMPTY
        if self.strided:
            return flat.reshape(micro_batches, self.batch_size, self.ranks).transpose(0, 2, 1)
        return flat.reshape(micro_batches, self.ranks, self.batch_size)


@dataclass(frozen=True)
class Groups:
    """Holds the sizes of a group (the generations of one row) and of a round (the groups generated at one time)."""

    rows: int
    round_rows: int
    generations: int = 1  # in a group
    passes: int = 1  # the micro-batches that each rank needs to train on a round once
    iterations: int = 1  # how often a round is trained on
    copies: int = 1  # neighbouring processes that share each batch, under sequence parallelism

    @property
    def dropped(self) -> int:
        """Return the number of rows in each epoch that do not fill a last round."""
        return self.rows % self.round_rows

    @property
    def why_dropped(self) -> str:
        return "GRPO needs whole groups" if self.generations > 1 else "too few rows are left for a whole round"

    def layout(self, processes: int) -> Layout:
        """Return the batches that the model trains on. The loader's are larger: each holds a rank's whole round."""
        ranks, round_size = processes // self.copies, self.round_rows * self.generations
        generations = self.rows // self.round_rows * round_size * self.iterations
        return Layout(generations, ranks, round_size // self.passes // ranks, drop_last=True)

    def describe(self) -> list[str]:
        again = f", {self.iterations} times over" if self.iterations > 1 else ""
        return [
            f"a round has {count(self.round_rows, 'row')} x {count(self.generations, 'generation')}, "
            f"and trains in {self.passes} {'batch' if self.passes == 1 else 'batches'} on each rank{again}",
            f"whole {'groups' if self.generations > 1 else 'rounds'} cost {count(self.dropped, 'row')} an epoch, "
            f"which leaves {self.rows - self.dropped:,}",
        ]

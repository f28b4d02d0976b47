"""Computes how an epoch's samples are split into batches and rounds, and how far a run has come through them.

Progress is measured in samples and not in steps, so that a run can resume with other ranks or batch sizes.
"""

import base64
import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainfeed.runtime.console import count

Grid = NDArray[np.int64]  # a number for each slot of a step: by micro-batch, by rank, and by slot in the batch
EMPTY = -1
Counts = NDArray[np.int64]  # how often each sample, or each row, has been drawn in this epoch
Order = NDArray[np.int64]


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
        round_size = self.ranks * self.batch_size
        if self.drop_last:
            return self.samples // round_size * round_size
        unit = self.ranks if self.strided or self.ranks == 1 else round_size
        return ceil_div(self.samples, unit) * unit

    @property
    def batches(self) -> int:
        """Return the number of batches on each rank."""
        return ceil_div(self.slots, self.ranks * self.batch_size)

    @property
    def padding(self) -> int:
        """Return the number of slots that are added to even out the ranks."""
        return max(self.slots - self.samples, 0)

    @property
    def dropped(self) -> int:
        return max(self.samples - self.slots, 0)

    def positions(self, first_batch: int, micro_batches: int, done: int = 0) -> Grid:
        """Return a step's positions. A slot is EMPTY after the epoch's end, and in the `done` that a resume skips."""
        micro_batches, round_size = min(micro_batches, self.batches - first_batch), self.ranks * self.batch_size
        flat = np.arange(first_batch * round_size, (first_batch + micro_batches) * round_size)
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

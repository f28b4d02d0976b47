"""How one epoch's samples fall into batches on each rank. Pure arithmetic."""

from dataclasses import dataclass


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

    def positions(self, rank: int, batch: int) -> range:
        start = batch * self.ranks * self.batch_size
        stop = min(start + self.ranks * self.batch_size, self.slots)
        if self.strided:
            return range(start + rank, stop, self.ranks)
        return range(start + rank * self.batch_size, min(start + (rank + 1) * self.batch_size, stop))

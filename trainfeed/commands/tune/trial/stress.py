"""Decides which steps of a trial get the heaviest batches that the data can produce, and their samples."""

from dataclasses import dataclass

from trainfeed.commands.tune.records import Role
from trainfeed.schedule.layout import ceil_div


@dataclass(frozen=True)
class Stress:
    """A trial's heavy steps. They come after step 1, so that the optimizer's state is already in memory."""

    heavy: list[int]  # see `Facts.heavy`
    batch: int
    accumulation: int
    ranks: int
    epoch_samples: int | None  # None where steps run across the ends of epochs

    def _is_full(self, step: int) -> bool:
        """Return whether the step has a full global batch. An epoch's short last step is not the worst case."""
        size = self.batch * self.accumulation * self.ranks
        if self.epoch_samples is None or self.epoch_samples <= size or self.epoch_samples % size == 0:
            return True
        return step % ceil_div(self.epoch_samples, size) != 0

    def role(self, step: int) -> Role:
        """Return the role of a step, counted from 1. The roles are the same at any batch size."""
        if step == 1:
            return "check"
        heaviest, mixed = [number for number in range(2, 6) if self._is_full(number)][:2]
        return "heaviest" if step == heaviest else "mixed" if step == mixed else "timed"

    def samples(self, step: int, place: int) -> list[int] | None:
        """Return the samples that replace the step's micro-batch number `place` (from 0), or None to keep it."""
        *heavy, lightest = self.heavy
        role = self.role(step)
        # The heaviest batch comes second if it can, when the first one's gradients are in memory.
        batches = ceil_div(self.epoch_samples, self.batch * self.ranks) if self.epoch_samples else self.accumulation
        turn = (place - 1) % min(self.accumulation, batches)
        if role == "heaviest":
            return [heavy[at % len(heavy)] for at in range(turn * self.batch, (turn + 1) * self.batch)]
        if role == "mixed" and turn == 0 and self.batch > 1:
            # Padding, masks and the logits that ms-swift keeps all grow with the gap between a batch's lengths.
            return [*(heavy[at % len(heavy)] for at in range(self.batch - 1)), lightest]
        return None

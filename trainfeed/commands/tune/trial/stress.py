"""Which steps of a trial take the heaviest batches that the data can produce, and what those hold. Pure arithmetic."""

from dataclasses import dataclass

from trainfeed.commands.tune.records import Role
from trainfeed.schedule.layout import ceil_div


@dataclass(frozen=True)
class Stress:
    """The heavy steps come after the first, so that the optimizer's state is in memory beside them."""

    heavy: list[int]  # see `Facts.heavy`
    batch: int
    accumulation: int
    ranks: int
    epoch_samples: int | None  # None where steps run across the ends of epochs

    def _is_full(self, step: int) -> bool:
        """An epoch's last step can be short, and then is not the worst case."""
        size = self.batch * self.accumulation * self.ranks
        if self.epoch_samples is None or self.epoch_samples <= size or self.epoch_samples % size == 0:
            return True
        return step % ceil_div(self.epoch_samples, size) != 0

    def role(self, step: int) -> Role:
        """Steps count from 1. Their roles are the same at any batch size."""
        if step == 1:
            return "check"
        heaviest, mixed = [number for number in range(2, 6) if self._is_full(number)][:2]
        return "heaviest" if step == heaviest else "mixed" if step == mixed else "timed"

    def samples(self, step: int, place: int) -> list[int] | None:
        """What stands in for the batch at this place in the step, counting from 0. None if it stays as it is."""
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

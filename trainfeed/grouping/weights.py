"""Gives each row of a merged pass the weight that its configured micro-batch would have given it."""

from collections import Counter
from typing import NamedTuple

import torch

from trainfeed.errors import HookError
from trainfeed.runtime.patching import Original


class Origin(NamedTuple):
    """Says which configured micro-batch one slot of a pass comes from."""

    batch: int  # numbered over all ranks of the step
    is_real: bool  # it holds its own usable row
    labels: int  # the tokens that carry loss


class RowWeights:
    """Describes the micro-batches that a step would have had, from the slots of all its passes on all ranks."""

    def __init__(self, origins: list[Origin]) -> None:
        self._slots = Counter(origin.batch for origin in origins)
        self._rows = Counter(origin.batch for origin in origins if origin.is_real)
        self._labels = Counter[int]()
        for origin in origins:
            self._labels[origin.batch] += origin.labels

    def scale(self, origins: list[Origin], by_rows: bool) -> float:
        """Return the factor for a pass's loss, which the trainer then divides by the number of micro-batches.

        With `by_rows` the loss is a mean over the pass's rows or pairs. Their micro-batches are all of one size.
        """
        batches, real = len(self._slots), [origin for origin in origins if origin.is_real]
        if not by_rows:  # `sum_of_batch_means` has weighed the rows
            return batches / len(self._rows)
        if any(rows < self._slots[batch] for batch, rows in self._rows.items()):  # as in `StepBatches.batch_scale`
            return len(real) * batches / self._rows.total()
        return len(real) / self._rows[real[0].batch] * batches / len(self._rows)

    def sum_of_batch_means(
        self,
        origins: list[Origin],
        original: Original,
        /,
        logits: torch.Tensor,
        labels: torch.Tensor,
        *args: object,
        **options: object,
    ) -> object:
        """Wrap a model's `loss_function`: divide each row's loss by the tokens of its micro-batch, not of the pass."""
        if options.get("num_items_in_batch") is not None:  # the step's count, so the pass's sum is right as it is
            return original(logits, labels, *args, **options)
        counts = [self._labels[origin.batch] for origin in origins if origin.is_real]
        if len(counts) != len(logits):
            raise HookError(
                f"group_by_video cannot weigh the rows, because the collator made {len(logits)} sequences of "
                f"{len(counts)} rows. Remove the setting."
            )
        # `split` gives one gradient of the logits' size, where slices would give one for each row.
        rows = zip(logits.split(1), labels.split(1), counts, strict=True)
        return sum(original(*row, *args, **{**options, "num_items_in_batch": max(count, 1)}) for *row, count in rows)

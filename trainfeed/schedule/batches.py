"""What is known about a collated batch, and how a sample's loss is switched off in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainfeed.errors import DataError
from trainfeed.journal import Read
from trainfeed.schedule.notes import Note

IGNORED = -100


@dataclass
class Tag:
    """Travels with a batch from the worker that built it."""

    samples: int = 0  # trained for the first time this epoch
    repeats: int = 0
    fillers: int = 0
    skipped: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    build_s: float = 0.0
    weightless: bool = False  # nothing in it may carry loss
    notes: list[Note] = field(default_factory=list)
    bad: dict[int, tuple[Note, ...]] = field(default_factory=dict)  # by sample index
    reads: list[Read] = field(default_factory=list)

    def count_tokens(self, batch: Any) -> None:
        for name, ids in batch.items() if isinstance(batch, Mapping) else ():
            if str(name).endswith("input_ids") and torch.is_tensor(ids):
                mask: Any = batch.get(name.removesuffix("input_ids") + "attention_mask")
                usable = torch.is_tensor(mask) and mask.shape == ids.shape
                self.tokens += int(torch.count_nonzero(mask)) if usable else ids.numel()
                self.padded_tokens += ids.numel()

    @classmethod
    def of_foreign(cls, batch: Any) -> "Tag":
        """For a batch that our builder did not make."""
        from transformers.trainer_pt_utils import find_batch_size

        tag = cls(samples=len(batch) if isinstance(batch, list) else find_batch_size(batch) or 0)
        tag.count_tokens(batch)
        labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
        tag.weightless = torch.is_tensor(labels) and labels.dim() == 2 and not labels.ne(IGNORED).any()
        return tag


def tensor_bytes(batch: Any) -> int:
    if torch.is_tensor(batch):
        return int(batch.numel() * batch.element_size())
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return sum(map(tensor_bytes, parts))


def without_loss(sample: Any) -> Any:
    """Before collation, which may join samples into one sequence."""
    if isinstance(sample, list):
        return [without_loss(member) for member in sample]
    if not isinstance(sample, Mapping) or sample.get("labels") is None:
        return sample
    labels = sample["labels"]
    ignored = torch.full_like(labels, IGNORED) if torch.is_tensor(labels) else [IGNORED] * len(labels)
    return {**sample, "labels": ignored}


def remove_loss(batch: Any, samples: list[Any], fillers: list[int]) -> None:
    """After collation, since some collators make the labels themselves."""
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    rows = [member for sample in samples for member in (sample if isinstance(sample, list) else [sample])]
    if torch.is_tensor(labels) and labels.dim() == 2:
        if len(labels) == len(samples) == len(rows):
            batch["labels"] = labels = labels.clone()  # it may be the same tensor as input_ids
            labels[fillers] = IGNORED
            return
        if all(isinstance(row, Mapping) and row.get("labels") is not None for row in rows):
            return
        if len(labels) == 1 and all(isinstance(row, Mapping) and "input_ids" in row for row in samples):
            batch["labels"] = labels = labels.clone()
            for filler in fillers:
                start = sum(len(sample["input_ids"]) for sample in samples[:filler])
                labels[0, start : start + len(samples[filler]["input_ids"])] = IGNORED
            return
    raise DataError("A filler's loss cannot be switched off: the collator gives no token labels. Set drop_last: true.")

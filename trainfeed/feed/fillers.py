"""How a sample's loss is switched off, so that it can stand in a batch and teach nothing."""

from collections.abc import Mapping
from typing import Any

import torch

from trainfeed.errors import DataError

IGNORED = -100
# What a framework's dataset and collator give. Most are mappings of tensors; a pack is a list of samples.
Sample = Any
Batch = Any


def without_loss(sample: Sample) -> Sample:
    """Before collation, which may join samples into one sequence."""
    if isinstance(sample, list):
        return [without_loss(member) for member in sample]
    if not isinstance(sample, Mapping) or sample.get("labels") is None:
        return sample
    labels = sample["labels"]
    ignored = torch.full_like(labels, IGNORED) if torch.is_tensor(labels) else [IGNORED] * len(labels)
    return {**sample, "labels": ignored}


def remove_loss(batch: Batch, samples: list[Sample], fillers: list[int]) -> None:
    """After collation, since some collators make the labels themselves."""
    labels: torch.Tensor = batch.get("labels") if isinstance(batch, Mapping) else None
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

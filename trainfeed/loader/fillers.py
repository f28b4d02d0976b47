"""Makes fillers: finds the sample that a collator cannot use, chooses another to copy, and switches its loss off."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from trainfeed.errors import DataError
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_errors import event_for_error, is_a_bad_row
from trainfeed.rows.samples import Samples

IGNORED = -100
# What a framework's dataset and collator give. Most are mappings of tensors; a pack is a list of samples.
Sample = Any
Batch = Any
Collate = Callable[[list[Sample]], Batch]


def copies(samples: list[Sample]) -> list[Sample]:
    """Return copies for a collator, which may change its samples. `remove_loss` still needs their lengths."""
    return [dict(sample) if type(sample) is dict else sample for sample in samples]


def run_collator(collate: Collate, samples: list[Sample]) -> Batch:
    """Call a collator, and let no StopIteration out: to a loader's iterator it would mean that the data has ended."""
    try:
        return collate(samples)
    except StopIteration as error:
        raise DataError("The collator raised StopIteration. Do the tokens of a row match its media?") from error


def event_if_bad(collate: Collate, sample: Sample) -> RowEvent | None:
    """Collate a copy of one sample. If its row is bad, return the event that skips it. Any other error is raised."""
    try:
        run_collator(collate, copies([sample]))
    except Exception as error:
        if not is_a_bad_row(error):
            raise
        return event_for_error(None, "skipped", error)
    return None


class _Unlabelled(dict[str, object]):
    """A filler whose labels the collator has yet to make."""

    is_left_out = False


def without_loss(sample: Sample) -> Sample:
    """Return the sample with its labels ignored. Call it before collation, which may join samples into one sequence."""
    if isinstance(sample, list):
        return [without_loss(member) for member in sample]
    if not isinstance(sample, Mapping):
        return sample
    if sample.get("labels") is None:
        return _Unlabelled(sample) if type(sample) is dict else sample
    labels = sample["labels"]
    ignored = torch.full_like(labels, IGNORED) if torch.is_tensor(labels) else [IGNORED] * len(labels)
    return {**sample, "labels": ignored}


def _is_filler(sample: Sample) -> bool:
    if isinstance(sample, list):
        return all(map(_is_filler, sample))
    labels = sample.get("labels") if isinstance(sample, Mapping) else None
    if labels is None:
        return isinstance(sample, _Unlabelled)
    if torch.is_tensor(labels):
        return bool(labels.eq(IGNORED).all())
    return isinstance(labels, list) and labels.count(IGNORED) == len(labels)


class RealSamplesOnly:
    """A collator that leaves the fillers out of a batch that has a real sample.

    Labels cannot hide a filler from a term that reads every token, such as a router's auxiliary loss.
    """

    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def __call__(self, samples: list[Sample]) -> Batch:
        real = [sample for sample in samples if not _is_filler(sample)] if isinstance(samples, list) else []
        if not real:
            return self._collate(samples)
        for sample in samples:
            if isinstance(sample, _Unlabelled):
                sample.is_left_out = True
        return self._collate(real)


def remove_loss(batch: Batch, samples: list[Sample], fillers: list[int]) -> None:
    """Ignore the labels of the samples at `fillers` after collation, since some collators make labels themselves."""
    if any(isinstance(sample, _Unlabelled) and sample.is_left_out for sample in samples):
        return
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


_SCANNED, _TRIED = 20_000, 500
_TRIED_IN_AN_OUTAGE = 3  # each costs a whole timeout
Modality = tuple[str, ...] | None  # None is any
Trial = Callable[[int], list[RowEvent] | None]  # why a sample cannot be used, or None if it can


class FillerChooser:
    """Finds a usable sample to copy a filler from, and remembers one for each modality."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._chosen: dict[Modality, int] = {}

    def choose(self, index: int, unusable: Collection[int], trial: Trial) -> int | None:
        """Return a usable sample, of the same modality if any: under ZeRO, uneven vision tower calls hang the ranks."""
        for modality in (self._samples.modality(index), None):
            chosen = self._chosen.get(modality)
            if chosen is None or chosen in unusable:
                chosen = self._search(modality, unusable, trial)
            if chosen is not None:
                self._chosen[modality] = chosen
                return chosen
        return None

    def _search(self, modality: Modality, unusable: Collection[int], trial: Trial) -> int | None:
        alike = (n for n in self._candidates() if modality is None or self._samples.modality(n) == modality)
        outages = 0
        for candidate in itertools.islice(alike, _TRIED):
            if candidate in unusable:
                continue
            events = trial(candidate)
            if events is None:
                return candidate
            outages += any(event.fault == "passing" for event in events)
            if outages == _TRIED_IN_AN_OUTAGE:
                break
        return None

    def _candidates(self) -> Iterator[int]:
        """Yield samples in a fixed order, so that a resume is exact. It is scattered, since bad rows come together."""
        size = len(self._samples.dataset)
        stride = next(n for n in itertools.count(max(round(size * 0.618), 1)) if math.gcd(n, size) == 1)
        return (n * stride % size for n in range(min(size, _SCANNED)))

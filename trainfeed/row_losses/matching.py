"""Matches the values that were captured from a micro-batch to its rows. It guesses nothing: a doubt gives no value."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from trainfeed.loader.fillers import IGNORED
from trainfeed.loader.metadata import BatchMetadata, SampleStats
from trainfeed.row_losses.store import RowLoss

Values = Mapping[str, NDArray[np.float32]]  # see `Capture`
Outcome = tuple[int, RowLoss]  # with the place of the row's sample among the real samples of its batch


def match(metadata: BatchMetadata, values: Values) -> Iterator[Outcome]:
    """Yield the outcome of each real row of a micro-batch."""
    if "rewards" in values:
        generations = zip(metadata.generated_rows, values["tokens"].tolist(), values["rewards"].tolist(), strict=True)
        yield from ((0, RowLoss(row, int(n), reward=reward)) for row, n, reward in generations if row is not None)
    elif "margins" in values:
        yield from _of_pairs(metadata, values)
    else:
        yield from _of_tokens(metadata.contents, values)


def _of_pairs(metadata: BatchMetadata, values: Values) -> Iterator[Outcome]:
    contents, margins = metadata.contents, values["margins"]
    sizes = len(contents), len(contents) + metadata.fillers + metadata.repeats  # a stream does not list its repeats
    order = np.argsort(np.argsort(-values["tags"], kind="stable")) if "tags" in values else np.arange(len(margins))
    has_margins = len(margins) in sizes and len(order) == len(margins)
    has_losses = has_margins and len(values["losses"]) == len(margins)
    real = [(at, sample) for at, sample in enumerate(contents) if not sample.is_filler]
    for number, (at, sample) in enumerate(real):
        loss = float(values["losses"][order[at]]) if has_losses else None
        margin = float(margins[order[at]]) if has_margins else None
        for row in sample.rows:
            tokens = sum(map(len, sample.labels)) // len(sample.rows)
            yield number, RowLoss(row.row, tokens, loss, has_losses and len(sample.rows) == 1, margin)


def _of_tokens(contents: list[SampleStats], values: Values) -> Iterator[Outcome]:
    labels = np.concatenate([np.empty(0, np.int32), *(ids for sample in contents for ids in sample.labels)])
    losses = _token_losses(labels, values)
    batch_loss = None if losses is not None else _batch_loss(len(labels), values)
    is_alone = sum(len(sample.rows) for sample in contents if not sample.is_filler) == 1
    start = number = 0
    for sample in contents:
        # The rows of a block of pre-training text cannot be told apart, so they share its tokens and its loss.
        is_split = len(sample.labels) == len(sample.rows)
        sizes = [len(ids) for ids in sample.labels]
        parts = zip(([row] for row in sample.rows), sizes, strict=True) if is_split else [(sample.rows, sum(sizes))]
        for rows, size in parts:
            loss, is_exact = batch_loss, is_alone and batch_loss is not None
            if losses is not None:
                loss, is_exact = float(losses[start : start + size].mean()) if size else None, len(rows) == 1
            start += size
            for at, row in enumerate(() if sample.is_filler else rows):
                yield number, RowLoss(row.row, (size + at) // len(rows), loss, is_exact)
        number += not sample.is_filler


def _token_losses(labels: NDArray[np.int32], values: Values) -> NDArray[np.float32] | None:
    """Return the loss of each label, if the cross-entropy was computed for just these labels, in this order."""
    if "targets" not in values:
        return None
    is_labelled = values["targets"] != IGNORED
    return values["token_losses"][is_labelled] if np.array_equal(values["targets"][is_labelled], labels) else None


def _batch_loss(labels: int, values: Values) -> float | None:
    """Return the batch's mean loss for a label, if the model gave a loss."""
    if "batch_loss" not in values or ("batch_tokens" in values and not labels):
        return None
    return float(values["batch_loss"][0] * (values["batch_tokens"][0] / labels if "batch_tokens" in values else 1))

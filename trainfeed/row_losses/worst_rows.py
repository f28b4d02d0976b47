"""Finds the rows whose loss stays highest.

A loss says little alone: it falls as the model learns, differs between data sets, and varies more in short answers. So
each is compared with its peers: rows of the same data set, with about as many labelled tokens, at about the same time.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from trainfeed.row_losses.columns import RowLosses
from trainfeed.runtime.json_files import Record

PEERS = 64
_FEWEST_PEERS = 16  # rows of a rarer length join those of the next length
_LEAST_SPREAD = 0.1  # once a task is learned, all losses are near 0, and their differences mean nothing
_NOT_FINITE = 1e6  # the value that stands for a loss that is not finite
_LENGTH_CLASSES = 32  # a class holds the lengths from one power of 2 to the next


def find(losses: RowLosses, most: int) -> list[Record]:
    """Return up to `most` rows that are worse than their peers, worst first. Each has the values of its last step."""
    scores, typical = _compare_with_peers(losses)
    order, starts = _group_by_row(losses)
    if not len(starts):
        return []
    # Later steps count more: until the model has learned the task, a wrong row looks like any other.
    scores, weights = scores[order], losses.step[order].astype(np.float32) + 1
    scores *= weights
    means = np.add.reduceat(scores, starts)
    means /= np.add.reduceat(weights, starts)
    del scores, weights  # 10 million entries must fit in 1 GB
    worst = np.flatnonzero((means > 0) & (means >= np.sort(means)[-most:][0]))
    worst = worst[np.argsort(-means[worst], kind="stable")[:most]]
    ends = np.where(worst + 1 < len(starts), starts.take(worst + 1, mode="clip"), len(order))
    last = order[ends - 1]
    return [
        {
            **row,
            "typical": losses.shown(typical[at]),
            "step": int(losses.step[at]),
            "times": int(end - starts[number]),
            "score": round(float(means[number]), 3),
        }
        for row, at, number, end in zip(losses.describe(last), last, worst, ends, strict=True)
    ]


def _group_by_row(losses: RowLosses) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the entries in the order of their rows, and where each known row starts in that order."""
    keys = losses.keys()
    order = np.argsort(keys, kind="stable").astype(np.int32)
    keys = keys[order]
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]]) & (keys >= 0)
    return order, np.flatnonzero(is_first).astype(np.int32)


def _compare_with_peers(losses: RowLosses) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return how far each value is above the median of its peers, in their own spread, and that median."""
    classes = _peer_classes(losses)
    order = np.argsort(classes, kind="stable")  # within a class, they stay in the order of their steps
    scores, typical = np.zeros(len(order), np.float32), np.zeros(len(order), np.float32)
    for start, stop in itertools.pairwise([0, *np.cumsum(np.bincount(classes)).tolist()]):
        # The last group takes the rest, and the others are compared many at a time.
        last = max(start, stop - PEERS - (stop - start) % PEERS)
        blocks = [order[at : min(at + PEERS**3, last)].reshape(-1, PEERS) for at in range(start, last, PEERS**3)]
        for groups in [*blocks, order[None, last:stop]] if start < stop else ():
            values = np.nan_to_num(losses.value[groups], nan=_NOT_FINITE, posinf=_NOT_FINITE, neginf=_NOT_FINITE)
            middle, high = np.quantile(values, [0.5, 0.9], axis=1, keepdims=True)
            # arcsinh grows slowly, so that one bad step does not outweigh a loss that is high in every epoch.
            scores[groups], typical[groups] = np.arcsinh((values - middle) / (high - middle + _LEAST_SPREAD)), middle
    return scores, typical


def _peer_classes(losses: RowLosses) -> NDArray[np.int32]:
    """Return a number for each entry, which is the same for entries of one data set and of about one length."""
    names, classes = losses.by_dataset()
    classes *= _LENGTH_CLASSES
    if losses.measure == "loss":  # a generation's length is not the row's
        classes += np.frexp(losses.tokens.astype(np.float32))[1].clip(max=_LENGTH_CLASSES - 1)
    sizes = np.bincount(classes, minlength=len(names) * _LENGTH_CLASSES).reshape(-1, _LENGTH_CLASSES)
    joined = np.arange(sizes.size, dtype=np.int32).reshape(sizes.shape)
    for by_length, numbers in zip(sizes, joined, strict=True):
        first = 0  # of the classes that are being joined
        for length in range(1, _LENGTH_CLASSES):
            if min(by_length[first:length].sum(), by_length[length:].sum()) >= _FEWEST_PEERS:
                first = length
            numbers[length] = numbers[first]
    return joined.ravel()[classes]

"""Cuts one step into forward passes. Each holds no more rows' worth of media than the configured batch size."""

from typing import NamedTuple

import numpy as np

from trainfeed.balance.arrange import Numbers
from trainfeed.schedule.layout import EMPTY, Grid, Order, ceil_div


class Member(NamedTuple):
    """One row of a pass."""

    position: int  # in the epoch's order
    batch: int  # the configured micro-batch that decides its weight, numbered over all ranks of the step


Group = list[Member]  # rows with the same media
Pass = list[Group]


def cut(positions: Grid, order: Order, keys: Numbers, size: int, lockstep: bool) -> list[list[Pass]]:
    """Return each rank's passes. There are never more than it has micro-batches.

    A micro-batch that lacks some of its rows stays as it is, since a mean gives those rows more weight. In `lockstep`,
    all ranks get equally many passes.
    """
    _, ranks, batch_size = positions.shape
    shares = [_share(positions, rank, order, keys, size) for rank in range(ranks)]
    least = [ceil_div(len(groups), batch_size) + len(unmerged) for groups, unmerged in shares]
    return [
        _spread(groups, (max(least) if lockstep else own) - len(unmerged)) + unmerged
        for own, (groups, unmerged) in zip(least, shares, strict=True)
    ]


def _share(positions: Grid, rank: int, order: Order, keys: Numbers, size: int) -> tuple[list[Group], list[Pass]]:
    """Return the groups in a rank's full micro-batches, and its other micro-batches as passes."""
    by_key: dict[int, Group] = {}
    unmerged: list[Pass] = []
    for number, batch in enumerate(positions[:, rank].tolist()):
        members = [Member(position, number * positions.shape[1] + rank) for position in batch]
        if all(0 <= position < len(order) for position in batch):
            for member in members:
                by_key.setdefault(int(keys[order[member.position]]), []).append(member)
        else:  # one that a resume has emptied keeps a slot, for its filler
            unmerged.append([[member] for member in members if member.position != EMPTY] or [members[:1]])
    return [rows[at : at + size] for rows in by_key.values() for at in range(0, len(rows), size)], unmerged


def _spread(groups: list[Group], passes: int) -> list[Pass]:
    """Divide the groups evenly among the passes. If there are too few, halve the largest, rather than run fillers."""
    while len(groups) < passes:
        at, largest = max(enumerate(groups), key=lambda entry: len(entry[1]))
        groups[at : at + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
    return [groups[part[0] : part[-1] + 1] for part in np.array_split(range(len(groups)), passes)] if passes else []

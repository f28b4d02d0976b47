"""Rearranges an epoch's order, so that each rank's share of each step is made of whole groups as far as it can be."""

import itertools
import zlib
from collections import defaultdict, deque

import numpy as np

from trainfeed.balance.arrange import Numbers
from trainfeed.schedule.layout import EMPTY, Layout, Order, ceil_div

_LOOK_AHEAD = 64  # groups, among which those that fill a share exactly are looked for
_EVENED_STEPS = 32  # whose shares are sorted together, so that the ranks of a step get equally many groups


def grouped(order: Order, keys: Numbers, size: int, layout: Layout, accumulation: int, done: int = 0) -> Order:
    """Return the order with samples of one key in groups of up to `size`. It depends on nothing but the arguments.

    The first `done` samples stay in place, and so do the last ones, if `drop_last` leaves them out.
    """
    places, shares = _shares(layout, accumulation, done)
    if not len(places):
        return order
    samples = order[done : done + len(places)]
    members, sizes = _groups(keys[samples], size)
    starts = np.cumsum(sizes) - sizes
    if np.all(samples[1:] > samples[:-1]):  # shuffling is off
        turns = np.argsort(members[starts])
    else:  # not by each group's first row, which would leave the small groups for the epoch's end
        turns = np.random.default_rng(zlib.crc32(samples.tobytes())).permutation(len(sizes))
    share_of, starts, sizes = _fill(starts[turns].tolist(), sizes[turns].tolist(), shares.tolist(), size)
    pieces = np.argsort(_evened(np.bincount(share_of), shares, layout.ranks)[share_of], kind="stable")
    starts, sizes = starts[pieces], sizes[pieces]
    result = order.copy()
    result[places] = samples[members[np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(len(places))]]
    return result


def _shares(layout: Layout, accumulation: int, done: int) -> tuple[Numbers, Numbers]:
    """Return the positions that are left to train, by step and then by rank, and how many each such share has."""
    positions = layout.positions(0, layout.batches, done)
    steps = ceil_div(len(positions), accumulation)
    positions = np.pad(positions, [(0, steps * accumulation - len(positions)), (0, 0), (0, 0)], constant_values=EMPTY)
    by_share = positions.reshape(steps, accumulation, layout.ranks, layout.batch_size).transpose(0, 2, 1, 3)
    is_due = (by_share != EMPTY) & (by_share < layout.samples)
    return by_share[is_due], is_due.sum(axis=(2, 3)).ravel()


def _groups(keys: Numbers, size: int) -> tuple[Numbers, Numbers]:
    """Return the places in `keys`, group after group, and the size of each group."""
    members = np.argsort(keys, kind="stable")
    ordered = keys[members]
    starts = np.flatnonzero((np.arange(len(keys)) - np.searchsorted(ordered, ordered)) % size == 0)
    return members, np.diff(starts, append=len(keys))


def _fill(starts: list[int], sizes: list[int], shares: list[int], largest: int) -> tuple[Numbers, Numbers, Numbers]:
    """Fill the shares with groups in turn, and return each piece's share, start and size.

    A share's last one or two groups may be taken from a little further on. A group is cut only if none of those fit.
    """
    coming, waiting = iter(range(len(sizes))), dict[int, None]()  # the oldest first
    by_size: dict[int, deque[int]] = defaultdict(deque)
    pieces: list[int] = []
    for share, room in enumerate(shares):
        while room:
            for group in itertools.islice(coming, _LOOK_AHEAD - len(waiting)):
                waiting[group] = None
                by_size[sizes[group]].append(group)
            group = next(iter(waiting))
            left = room - sizes[group]
            if left and left <= largest and len(by_size[left]) <= (left == sizes[group]):  # nothing could follow it
                group = _fitting(by_size, room, largest, group)
            taken = min(sizes[group], room)
            pieces += share, starts[group], taken
            by_size[sizes[group]].popleft()
            room, starts[group], sizes[group] = room - taken, starts[group] + taken, sizes[group] - taken
            if sizes[group]:
                by_size[sizes[group]].appendleft(group)
            else:
                del waiting[group]
    share_of, piece_starts, piece_sizes = np.array(pieces).reshape(-1, 3).T
    return share_of, piece_starts, piece_sizes


def _fitting(by_size: dict[int, deque[int]], room: int, largest: int, default: int) -> int:
    """Return the oldest group that fills `room`, or else one that does so with a second, or else `default`."""
    if by_size[room]:
        return by_size[room][0]
    for size in range(min(largest, room - 1), (room - 1) // 2, -1):
        if by_size[size] and len(by_size[room - size]) > (2 * size == room):
            return by_size[size][0]
    return default


def _evened(groups: Numbers, shares: Numbers, ranks: int) -> Numbers:
    """Return the place that each share moves to, so that the shares of a step have about equally many groups."""
    is_full = (shares.reshape(-1, ranks) == shares.max()).all(axis=1)
    full = np.flatnonzero(np.repeat(is_full, ranks))
    steps = full[np.lexsort((groups[full], np.arange(len(full)) // (ranks * _EVENED_STEPS)))].reshape(-1, ranks)
    place = np.arange(len(shares))
    place[steps[np.argsort(steps[:, 0])].ravel()] = full
    return place

"""Chooses which frames to read, and finds the packets that they need. It does no I/O."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainfeed.video.index import Ints, Packets

Sampling = Literal["exact", "fast"]


@dataclass(frozen=True)
class PacketRange:
    """Describes a run: the packets to decode together, from a key frame to the last one that is needed."""

    key: int  # the key frame's position in `Packets.keys`
    start: int
    stop: int  # exclusive
    wanted: dict[int, int]  # pts -> frame index

    @property
    def cost(self) -> int:
        """Return the decoding cost, in frames. A key frame costs about as much as five others."""
        return self.stop - self.start + 4


def spread(total: int, count: int) -> Ints:
    """Return the indices of `count` out of `total` frames, evenly spaced from the first to the last."""
    return np.linspace(0, total - 1, count).round().astype(np.int64)


def _keys_of(packets: Packets, frames: Ints) -> Ints:
    # By display time: in an open GOP, frames stored after a key frame can still need the one before.
    return np.searchsorted(packets.pts[packets.keys], packets.pts[packets.shown[frames]], side="right") - 1


def plan_runs(packets: Packets, frames: Ints) -> list[PacketRange]:
    """Return one run of packets for each GOP that holds any of `frames`."""
    frames = np.unique(frames)
    keys = _keys_of(packets, frames)
    runs = []
    for key in np.unique(keys):
        members = frames[keys == key]
        stored = packets.shown[members]
        wanted = dict(zip(packets.pts[stored].tolist(), members.tolist(), strict=True))
        runs.append(PacketRange(int(key), int(packets.keys[key]), int(stored.max()) + 1, wanted))
    return runs


def split_threads(threads: int, runs: int) -> tuple[int, int]:
    """Return the number of decoders and the threads of each. Whole GOPs in parallel scale best."""
    decoders = min(threads, runs)
    return decoders, threads // decoders


def decoding_cost(packets: Packets, frames: Ints) -> int:
    """Return the cost of decoding `frames`, in the unit of `PacketRange.cost`."""
    return sum(run.cost for run in plan_runs(packets, frames))


def cheapest_nearby(packets: Packets, frames: Ints) -> Ints:
    """Move each frame to the one that is cheapest to decode, without passing half way to a neighbour."""
    distinct, position = np.unique(frames, return_inverse=True)
    starts = np.concatenate([distinct[:1], (distinct[:-1] + distinct[1:]) // 2 + 1])
    stops = np.concatenate([starts[1:], distinct[-1:] + 1])
    moved = []
    for frame, start, stop in zip(distinct, starts, stops, strict=True):
        candidates = np.arange(start, stop)
        cost = packets.shown[candidates] - packets.keys[_keys_of(packets, candidates)]
        distance = np.abs(candidates - frame)
        cheapest_then_nearest = np.lexsort((distance, cost))
        moved.append(candidates[cheapest_then_nearest[0]])
    return np.array(moved, np.int64)[position]

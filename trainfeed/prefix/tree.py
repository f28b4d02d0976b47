"""Finds the starts that sequences have in common, as a tree of segments. Each segment is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
# Shared text must be this long, and this part of the longest sequence. Each segment costs an attention call.
_LEAST_TOKENS, _LEAST_PART = 32, 0.1


@dataclass(frozen=True)
class Tokens:
    """One sequence, without its padding."""

    keys: Numbers  # a row for each token, with all that the model is told about it: id, positions and picture
    media: Sequence[tuple[int, int]] = ()  # where each image or video starts and ends

    def last_cut(self, at: int) -> int:
        """Return the last place up to `at` that is not inside an image or video, which the tower must get whole."""
        return next((start for start, end in self.media if start < at < end), at)


@dataclass(frozen=True)
class Segment:
    """The tokens from `start` to `end`, which are the same in each of `sequences`."""

    sequences: tuple[int, ...]
    start: int
    end: int
    parents: tuple[int, ...]  # the segments that come before it in those sequences

    def __len__(self) -> int:
        return self.end - self.start


def find_segments(sequences: Sequence[Tokens]) -> list[Segment]:
    """Cover all tokens with segments. Each segment is followed by those that continue it."""
    least = max(_LEAST_TOKENS, _LEAST_PART * max(len(one.keys) for one in sequences))
    segments: list[Segment] = []
    waiting: list[tuple[tuple[int, ...], int, tuple[int, ...]]] = [(tuple(range(len(sequences))), 0, ())]
    while waiting:
        members, start, parents = waiting.pop()
        first = sequences[members[0]]
        common = min(_first_difference(first.keys, sequences[member].keys, start) for member in members)
        end = first.last_cut(common)
        has_media = any(start <= at < end for at, _ in first.media)
        if end > start and (len(members) == 1 or has_media or end - start >= least):
            segments.append(Segment(members, start, end, parents))
            start, parents = end, (*parents, len(segments) - 1)
        if len(members) > 1:
            branches: dict[object, list[int]] = {}
            for member in members:  # a sequence that ends here is a branch of its own
                next_token = sequences[member].keys[common : common + 1]
                branches.setdefault(next_token.tobytes() or member, []).append(member)
            waiting += [(tuple(branch), start, parents) for branch in reversed(branches.values())]
    return segments


def _first_difference(one: Numbers, other: Numbers, start: int) -> int:
    end = min(len(one), len(other))
    differing = np.flatnonzero((one[start:end] != other[start:end]).any(axis=1))
    return start + int(differing[0]) if len(differing) else end

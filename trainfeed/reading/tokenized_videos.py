"""Notices that a video is no longer the one from which its row's tokens were counted."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from trainfeed.video.index import Index
from trainfeed.video.options import Sampling
from trainfeed.video.sources import urls

Fingerprint = tuple[int, int]  # hashes of a video's name, and of all that its tokens depend on


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big", signed=True)


def fingerprint(text: str, stream: str, index: Index, sampling: Sampling) -> Fingerprint:
    """Describe the video that a row's `text` names. A copy of the file, on another node, gives the same result."""
    data = repr((index.picture.size, str(index.duration), str(index.fps))).encode() + index.timestamps.tobytes()
    if sampling == "fast" and index.packets is not None:  # it chooses frames by their distance from a key frame
        data += index.packets.keys.tobytes() + index.packets.shown.tobytes()
    return _hash(f"{stream} {urls.shown(text)}".encode(errors="backslashreplace")), _hash(data)


class TokenizedVideos:
    """Each video's fingerprint when it was tokenized. It is one array, which forked workers share."""

    def __init__(self) -> None:
        self.table = np.empty((2, 0), np.int64)  # a column for each fingerprint, sorted by name

    def add(self, fingerprints: Iterable[Sequence[int]]) -> None:
        table = np.hstack([self.table, np.array(list(fingerprints), np.int64).reshape(-1, 2).T])
        self.table = np.ascontiguousarray(np.unique(table, axis=1)) if table.size else table

    def has_changed(self, now: Fingerprint) -> bool:
        """Whether any row was tokenized with another video of this name."""
        names, contents = self.table
        return bool(np.any(contents[names.searchsorted(now[0]) : names.searchsorted(now[0], "right")] != now[1]))

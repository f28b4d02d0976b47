"""Detects that a video has changed since its row was tokenized: by its size, or by the frames that it holds."""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence

import numpy as np

from trainfeed.video.formats.frame_folder import is_picture
from trainfeed.video.frame_plan import Sampling
from trainfeed.video.index import Index
from trainfeed.video.sources import fragments, urls
from trainfeed.video.sources.object_stores import remote_at

Fingerprint = tuple[int, int]  # hashes of a video's name, and of all that its tokens depend on
_REQUEST_TIMEOUT_S = 30


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big", signed=True)


def fingerprint(text: str, stream: str, index: Index, sampling: Sampling) -> Fingerprint:
    """Return the fingerprint of the video that a row's `text` names. A copy on another node gives the same one."""
    data = repr((index.picture.size, str(index.duration), str(index.fps))).encode() + index.timestamps.tobytes()
    if sampling == "fast" and index.packets is not None:  # it chooses frames by their distance from a key frame
        data += index.packets.keys.tobytes() + index.packets.shown.tobytes()
    return _hash(f"{stream} {urls.shown(text)}".encode(errors="backslashreplace")), _hash(data)


class TokenizedVideos:
    """Holds each video's fingerprint from when it was tokenized, in one array that forked workers share."""

    def __init__(self) -> None:
        self.table = np.empty((2, 0), np.int64)  # a column for each fingerprint, sorted by name

    def add(self, fingerprints: Iterable[Sequence[int]]) -> None:
        """Add fingerprints to the table."""
        table = np.hstack([self.table, np.array(list(fingerprints), np.int64).reshape(-1, 2).T])
        self.table = np.ascontiguousarray(np.unique(table, axis=1)) if table.size else table

    def has_changed(self, now: Fingerprint) -> bool:
        """Return whether any row was tokenized with a different video of this name."""
        names, contents = self.table
        return bool(np.any(contents[names.searchsorted(now[0]) : names.searchsorted(now[0], "right")] != now[1]))


def sizes_of(path: str) -> list[int]:
    """Return a file's size, or a folder's number of images and the size of one. Raise OSError if there is neither."""
    base, fragment = fragments.split(path)
    if remote := remote_at(base, time.monotonic() + _REQUEST_TIMEOUT_S):
        if "?" in base:  # its query is hidden, so it cannot be requested
            return []
        if remote.is_folder():
            return [len(remote.files())]
        identity = remote.identity()
        return [remote.version.size] if identity is None else list(identity[1:])
    if fragment and not os.path.exists(path):
        path = base
    if not os.path.isdir(path):
        return [os.stat(path).st_size]
    pictures = [name for name in os.listdir(path) if is_picture(name)]
    return [len(pictures), os.stat(os.path.join(path, min(pictures))).st_size] if pictures else [0]

"""Records what happens to videos while a batch is built or a row is mapped, and says whether pixels are needed.

The fingerprints and sizes that it records show later whether a video has changed since its row was tokenized.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from trainfeed.errors import VideoError
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import holding
from trainfeed.video.convert import Pixels
from trainfeed.video.formats.frame_folder import is_picture
from trainfeed.video.frame_plan import Sampling
from trainfeed.video.index import Index
from trainfeed.video.sources import fragments, places
from trainfeed.video.sources.object_stores import remote_at

# count: only shapes are needed, so nothing is decoded. fill: the same, but the frame cache is filled.
Purpose = Literal["train", "count", "fill"]
Fingerprint = tuple[int, int]  # hashes of a video's name, and of all that its tokens depend on
_REQUEST_TIMEOUT_S = 30


@dataclass
class Read:
    """One read of a video, which becomes one line of videos.jsonl."""

    video: str
    codec: str
    duration_s: float
    height: int
    width: int
    frames: int
    frame_bytes: int
    open_s: float
    decode_s: float = 0.0
    resize_s: float = 0.0
    cache_hit: bool = False
    backend: str | None = None
    fast_share: float = 1.0  # the fraction of this decoding that `video_sampling: fast` would still need
    # When its decoding began, and who did it.
    time: float = field(default_factory=time.time)
    rank: int = field(default_factory=lambda: World.of_launcher().rank)
    pid: int = field(default_factory=os.getpid)
    shared: bool = False  # another row, micro-batch or worker had just read these frames, so they were reused


@dataclass
class Recording:
    """Carries information between the reader and its caller, since the framework's code lies between the two."""

    purpose: Purpose = "train"
    light: bool = False  # whether processors may give `LightPixels`
    reads: list[Read] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)  # seconds, by video
    damaged: dict[str, int] = field(default_factory=dict)  # frames lost, by video
    hdr: dict[str, str] = field(default_factory=dict)  # "HLG" or "PQ", by video
    assumed_fps: dict[str, float] = field(default_factory=dict)  # by folder of frames whose name gives no rate
    cuts: list[str] = field(default_factory=list)  # how a length limit shortened the row
    fits: list[str] = field(default_factory=list)  # how `fit_videos` kept the row within it
    # By video. Finding the row at fault reads each video again, and a second timeout would cost as much as the first.
    failures: dict[str, VideoError] = field(default_factory=dict)
    fingerprints: set[Fingerprint] | None = None  # one for each video, only while a dataset is mapped ahead of training
    remote_sizes: dict[str, list[int]] = field(default_factory=dict)  # by URL, what `sizes_of` would ask for
    shared: dict[str, Pixels] | None = None  # decoded frames, kept while both halves of a pair are built


_current: ContextVar[Recording] = ContextVar("recording")


def current() -> Recording:
    """Return the current recording. Outside `record`, return a new one that is then discarded."""
    return _current.get(None) or Recording()


@contextmanager
def record(purpose: Purpose = "train", share: bool = False, light: bool = False) -> Iterator[Recording]:
    """Start a new recording. With `share`, the same frames of the same video are decoded only once."""
    recording = Recording(purpose, light, shared={} if share else None)
    try:
        with holding(_current, recording):
            yield recording
    finally:
        recording.shared = None


def count_only() -> AbstractContextManager[Recording]:
    """Start a recording that only counts tokens. Facts about videos are kept, but reads, cuts and fits are not."""
    return holding(_current, replace(current(), purpose="count", reads=[], cuts=[], fits=[], shared=None))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big", signed=True)


def fingerprint(text: str, stream: str, index: Index, sampling: Sampling) -> Fingerprint:
    """Return the fingerprint of the video that a row's `text` names. A copy on another node gives the same one."""
    data = repr((index.picture.size, str(index.duration), str(index.fps))).encode() + index.timestamps.tobytes()
    if sampling == "fast" and index.packets is not None:  # it chooses frames by their distance from a key frame
        data += index.packets.keys.tobytes() + index.packets.shown.tobytes()
    return _hash(f"{stream} {places.shown_url(text)}".encode(errors="backslashreplace")), _hash(data)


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

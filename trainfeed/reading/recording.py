"""Records what happens to videos while a batch is built or a row is mapped, and says whether pixels are needed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

from trainfeed.errors import VideoError
from trainfeed.reading.changed_videos import Fingerprint
from trainfeed.runtime.distributed import World
from trainfeed.video.convert import Pixels

# count: only shapes are needed, so nothing is decoded. fill: the same, but the frame cache is filled.
Purpose = Literal["train", "count", "fill"]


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
    token = _current.set(recording)
    try:
        yield recording
    finally:
        _current.reset(token)
        recording.shared = None


@contextmanager
def count_only() -> Iterator[Recording]:
    """Start a recording that only counts tokens. Facts about videos are kept, but reads, cuts and fits are not."""
    counting = replace(current(), purpose="count", reads=[], cuts=[], fits=[], shared=None)
    token = _current.set(counting)
    try:
        yield counting
    finally:
        _current.reset(token)

"""What happens to videos and tokens while a batch is built or a row is mapped, and whether pixels are needed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

from trainfeed.errors import VideoError
from trainfeed.reading.tokenized_videos import Fingerprint
from trainfeed.runtime.distributed import World
from trainfeed.video.convert import Pixels

# count: only shapes are needed, so nothing is decoded. fill: the same, but the frame cache is filled.
Purpose = Literal["train", "count", "fill"]


@dataclass
class Read:
    """One line of videos.jsonl."""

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
    fast_share: float = 1.0  # of this decoding, what `video_sampling: fast` would still need
    # When its decoding began, and who did it.
    time: float = field(default_factory=time.time)
    rank: int = field(default_factory=lambda: World.of_launcher().rank)
    pid: int = field(default_factory=os.getpid)
    shared: bool = False  # another row, pass or worker had just read these frames, so nothing was read again


@dataclass
class Recording:
    """The frameworks' code lies between us and the reader, so this is how the two tell each other things."""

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
    fingerprints: set[Fingerprint] | None = None  # of each video, only while a dataset is mapped ahead of training
    remote_sizes: dict[str, list[int]] = field(default_factory=dict)  # by URL, what `on_disk.sizes` would ask for
    shared: dict[str, Pixels] | None = None  # decoded frames, kept while both halves of a pair are built


_current: ContextVar[Recording] = ContextVar("recording")


def current() -> Recording:
    """Outside `record`, one that nobody reads."""
    return _current.get(None) or Recording()


@contextmanager
def record(purpose: Purpose = "train", share: bool = False, light: bool = False) -> Iterator[Recording]:
    """With `share`, the same frames of the same video are decoded only once."""
    recording = Recording(purpose, light, shared={} if share else None)
    token = _current.set(recording)
    try:
        yield recording
    finally:
        _current.reset(token)
        recording.shared = None


@contextmanager
def rehearse() -> Iterator[Recording]:
    """Only to count tokens. What it finds out about videos stays on the record, but not what it does to the row."""
    rehearsal = replace(current(), purpose="count", reads=[], cuts=[], fits=[], shared=None)
    token = _current.set(rehearsal)
    try:
        yield rehearsal
    finally:
        _current.reset(token)

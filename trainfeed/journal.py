"""What happens to videos and tokens while a batch is built or a row is mapped, and whether pixels are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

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


@dataclass
class Journal:
    purpose: Purpose = "train"
    reads: list[Read] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)
    damaged: dict[str, int] = field(default_factory=dict)  # frames lost, by video
    cuts: list[str] = field(default_factory=list)  # how a length limit shortened the row
    shared: dict[str, Any] | None = None  # decoded frames, kept while both halves of a pair are built


_open: list[Journal] = []


def current() -> Journal:
    """Outside `keep`, one that nobody reads."""
    return _open[-1] if _open else Journal()


@contextmanager
def keep(purpose: Purpose = "train", share: bool = False) -> Iterator[Journal]:
    journal = Journal(purpose, shared={} if share else None)
    _open.append(journal)
    try:
        yield journal
    finally:
        _open.pop()
        journal.shared = None

"""`probe_video` and `read_video`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from trainfeed.settings import Backend, Sampling
from trainfeed.video import backends
from trainfeed.video.convert import Pixels
from trainfeed.video.index import Ints
from trainfeed.video.plan import spread
from trainfeed.video.source import SourceLike
from trainfeed.video.video import DamagedVideoError, Video, logger


@dataclass(frozen=True, eq=False)
class VideoInfo:
    """What a player shows. Width and height are the first frame's, upright."""

    num_frames: int
    width: int
    height: int
    duration: float
    fps: float
    timestamps: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Clip:
    data: Pixels  # (T, H, W, 3), RGB, upright
    indices: list[int]  # positions among the frames a player shows
    timestamps: list[float]  # seconds from the first frame shown
    backend: str  # which library decoded it


def probe_video(source: SourceLike, *, timeout: float | None = 120) -> VideoInfo:
    """Count and time the frames of a path, URL, bytes or binary file. Raises VideoError if it is unreadable."""
    _check_timeout(timeout)
    with Video(source, timeout, 1, "best") as video:
        index = video.index
    height, width = index.picture.size
    return VideoInfo(len(index), width, height, float(index.duration), float(index.fps), index.timestamps)


def read_video(
    source: SourceLike,
    indices: Sequence[int] | None = None,
    num_frames: int | None = None,
    size: tuple[int, int] | None = None,
    sampling: Sampling = "exact",
    backend: Backend = "auto",
    threads: int | None = None,
    timeout: float | None = 120,
) -> Clip:
    """Read the frames at `indices`, or `num_frames` spread from first to last, or else every frame.

    Without `size` (height, width), the PyAV backend's pixels equal a sequential decode bit for bit.
    Raises VideoError if the source is unreadable or an index is out of range.
    """
    if indices is not None and num_frames is not None:
        raise ValueError("Give either indices or num_frames, not both.")
    for name, value, valid in (("sampling", sampling, get_args(Sampling)), ("backend", backend, get_args(Backend))):
        if value not in valid:
            raise ValueError(f"{name} must be one of {', '.join(valid)}; got {value!r}.")
    for name, count in (("num_frames", num_frames), ("threads", threads)):
        if count is not None and not _is_count(count):
            raise ValueError(f"{name} must be a whole number, 1 or more; got {count!r}.")
    if size is not None:
        if np.shape(size) != (2,) or not all(map(_is_count, size)):
            raise ValueError(f"size must be (height, width), both 1 or more; got {size!r}.")
        size = int(size[0]), int(size[1])
    _check_timeout(timeout)
    asked = None if indices is None else _whole_numbers(indices)
    if backend not in ("auto", "pyav"):
        backends.require(backend)

    with Video(source, timeout, threads, "best") as video:

        def read() -> Clip:
            total = len(video.index)
            frames = spread(total, num_frames or total) if asked is None else asked
            frames = video.choose(frames, sampling)
            pixels, used = video.read(frames, size, backend)
            return Clip(pixels, frames.tolist(), video.index.timestamps[frames].tolist(), used)

        try:
            clip = read()
        except DamagedVideoError:
            video.reindex()
            clip = read()
        if video.index.lost_frames:
            logger.warning("Video %r is damaged: %d frames are lost.", video.source.name, video.index.lost_frames)
        return clip


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < float("inf")):
        raise ValueError(f"timeout must be a number of seconds above 0, or None; got {timeout!r}.")


def _whole_numbers(indices: Sequence[int]) -> Ints:
    array = np.asarray(indices)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise ValueError("indices must be a sequence of one or more whole numbers.")
    return array.astype(np.int64)

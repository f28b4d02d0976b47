"""Provides the reader's public functions, `probe_video` and `read_video`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from trainfeed.video import backends
from trainfeed.video.backends import Backend
from trainfeed.video.convert import Pixels
from trainfeed.video.frame_plan import Sampling, spread
from trainfeed.video.index import Ints
from trainfeed.video.open_video import DamagedVideoError, Video, logger
from trainfeed.video.sources.archives.lookup import Archives, Patterns
from trainfeed.video.sources.source import Locate, SourceLike


@dataclass(frozen=True, eq=False)
class VideoInfo:
    """Describes a video as a player shows it.

    Attributes:
        num_frames: How many frames it shows. Frames that an edit list hides are not counted.
        width: The upright width of the first frame, in stored pixels: non-square pixels are not stretched.
        height: The height, measured in the same way.
        duration: Seconds from the start of the first frame to the end of the last.
        fps: Frames per second; the average, where the rate varies.
        timestamps: When each frame is shown, in seconds from the first. Ascending and read-only.
    """

    num_frames: int
    width: int
    height: int
    duration: float
    fps: float
    timestamps: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Clip:
    """Holds the frames that were read from a video, in the requested order.

    Attributes:
        data: The pixels: uint8 of shape (frames, height, width, 3), RGB, upright.
        indices: Each frame's position among those that a player shows, from 0. With `sampling="fast"` these are the
            frames that were read, which can differ from those asked for.
        timestamps: When each frame is shown, in seconds from the video's first.
        backend: The library that decoded them: "pyav", "torchcodec", "decord", or for a folder "pillow".
    """

    data: Pixels
    indices: list[int]
    timestamps: list[float]
    backend: str


def probe_video(
    source: SourceLike, *, timeout: float | None = 120, video_archives: Patterns | None = None
) -> VideoInfo:
    """Return a video's frame count, size and frame times. For most files, only the first frame is decoded.

    Args:
        source: A path, a URL, the video's bytes, or a binary file, which is fully read and left open. A folder of
            frames and a fragment are taken as in `read_video`.
        timeout: Seconds that the call may take, or None for no limit.
        video_archives: A glob of zip, tar and tar.gz files, or a list of globs. A path that is not on disk is looked
            for in them. Each is indexed once, outside `timeout`, and the index is kept between runs.

    Raises:
        VideoError: The source is absent or unreadable, or was not read in time. Its `fault` says which.
        SettingsError: `video_archives` matches no file, or cannot be indexed.
        ValueError: `timeout` is not a number above 0.
        TypeError: `source` is of another type.
    """
    _check_timeout(timeout)
    with Video(source, timeout, 1, "best", locate=_locate_in(video_archives), need="index") as video:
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
    *,
    video_archives: Patterns | None = None,
) -> Clip:
    """Read the frames at `indices`, or `num_frames` spread from first to last, or else every frame.

    A damaged video gives the frames that can be decoded, and a warning on the "trainfeed" logger.

    Args:
        source: A path; a URL of HTTP or of a store (s3://, gs://, oss://, hf://); the video's bytes, alone or as
            {"bytes": ..., "path": ...}; or a binary file, which is fully read and left open. With `#t=2,6`
            after a name, the video is seconds 2 up to 6, whose frames and times count from 0. A folder is the pictures
            in it, in numeric order, at the rate in `#fps=3` or else at 2 a second.
        indices: Positions among the frames that a player shows, from 0. Any order, and repeats, are fine.
        num_frames: How many frames to spread evenly. If the video has fewer, some are repeated.
        size: (height, width) in pixels to resize to, bicubic with antialiasing. By default that of the first frame,
            and then PyAV's pixels equal a sequential decode bit for bit.
        sampling: "exact" reads exactly these frames. "fast" moves each to the one that is cheapest to decode, less
            than half way to its neighbour.
        backend: "auto" or "pyav" for PyAV. "torchcodec" and "decord" decode the files that they are known to get
            right, and leave the others to PyAV.
        threads: How many threads decode. By default this process's share of the machine's cores.
        timeout: Seconds that the call may take, or None for no limit.
        video_archives: A glob of zip, tar and tar.gz files, or a list of globs. A path that is not on disk is looked
            for in them. Each is indexed once, outside `timeout`, and the index is kept between runs.

    Raises:
        VideoError: The source is absent or unreadable or was not read in time, its fragment is malformed, the
            span or an index is out of range, or the frames would take over 32 GiB. Its `fault` says whether trying
            again can help.
        SettingsError: `backend` or a store's package is not installed, or `video_archives` matches no file or cannot
            be indexed.
        ValueError: An argument is invalid, or both `indices` and `num_frames` are given.
        TypeError: `source` is of another type.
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

    def read(video: Video) -> Clip:
        total = len(video.index)
        frames = spread(total, num_frames or total) if asked is None else asked
        frames = video.choose(frames, sampling)
        pixels, used = video.read(frames, size, backend)
        return Clip(pixels, frames.tolist(), video.index.timestamps[frames].tolist(), used)

    with Video(source, timeout, threads, "best", locate=_locate_in(video_archives)) as video:
        try:
            clip = read(video)
        except DamagedVideoError:
            video.reindex()
            clip = read(video)
        if video.index.lost_frames:
            logger.warning("Video %r is damaged: %d frames are lost.", video.source.name, video.index.lost_frames)
        return clip


def _locate_in(patterns: Patterns | None) -> Locate | None:
    if not patterns:
        return None
    archives = Archives(patterns)
    return lambda path: archives.find(path) or path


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

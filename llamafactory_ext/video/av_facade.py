"""Replaces the `av` module inside LLaMA-Factory's plugins.

Their loops read the header, choose frames, then decode every frame and keep the chosen. Given this facade, they see
the true header, and a video that holds only the chosen frames. The sampling rule and the sizes stay theirs.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import av
from PIL import Image

from trainfeed.reading.reader import Reader
from trainfeed.runtime.patching import Original, holding
from trainfeed.video.convert import Size
from trainfeed.video.formats.frame_folder import DEFAULT_FPS
from trainfeed.video.index import Ints
from trainfeed.video.sources.source import SourceLike

_default_fps: ContextVar[float] = ContextVar("default_fps", default=DEFAULT_FPS)
_size: ContextVar[Size | None] = ContextVar("size", default=None)


def assuming(fps: float) -> AbstractContextManager[object]:
    """Set the frame rate for frame folders whose name gives none. The loops pass only the name to `av.open`."""
    return holding(_default_fps, fps)


def resizing(size: Size) -> AbstractContextManager[object]:
    """Make the loops see a video of this size."""
    return holding(_size, size)


class Container:
    """Acts as a PyAV container, and also as its only stream."""

    type = "video"
    time_base = 1

    def __init__(self, reader: Reader, source: SourceLike, mode: str = "r") -> None:
        self.video = reader.open(source, "first", _default_fps.get())
        index = self.video.index
        self.frames, self.duration, self.average_rate = len(index), index.duration, index.fps
        self.size: Size = _size.get() or index.picture.size
        self.height, self.width = self.size
        self.chosen: Ints | None = None

    @property
    def streams(self) -> list["Container"]:
        return [self]

    def seek(self, offset: int) -> None:
        """Do nothing: the loops seek only to the start."""

    def decode(self, stream: object) -> Iterator[SimpleNamespace]:
        """Yield only the chosen frames. They are blank when only tokens are counted."""
        assert self.chosen is not None, "LLaMA-Factory decoded a video without choosing its frames"
        with self.video as video:
            pixels = video.frames(self.chosen, self.size)
        blank = Image.new("RGB", self.size[::-1]) if pixels is None else None
        for at in range(len(self.chosen)):
            image = blank if pixels is None else Image.fromarray(pixels[at])
            yield SimpleNamespace(to_image=lambda image=image: image)

    def close(self) -> None:
        self.video.close()


def facade(reader: Reader) -> SimpleNamespace:
    """Return the object that replaces the `av` module."""
    return SimpleNamespace(open=functools.partial(Container, reader), FFmpegError=av.FFmpegError)


class _Chosen(list[float]):
    """The frame positions from which timestamps are computed. `in` is always true, so the loops keep every frame."""

    def __contains__(self, frame: object) -> bool:
        return True


def choose_frames(original: Original, plugin: Any, /, video_stream: object, *args: object, **kwargs: object) -> Any:
    """Run the plugin's own frame sampling, and tell the container which frames to decode, and at what size."""
    indices = original(plugin, video_stream, *args, **kwargs)
    if not isinstance(video_stream, Container):
        return indices
    video_stream.chosen = video_stream.video.sample(indices)
    if "image_max_pixels" in kwargs:
        video_stream.size = _final_size(plugin, video_stream.size, kwargs)
    return _Chosen(video_stream.video.index.positions(video_stream.chosen))


@dataclass
class _Outline:
    """An image without pixels, used to learn how a plugin would resize one."""

    width: int
    height: int
    resizes: int = 0
    mode: str = "RGB"

    def resize(self, size: tuple[int, int]) -> "_Outline":
        return _Outline(*size, self.resizes + 1)


def _final_size(plugin: Any, size: Size, kwargs: dict[str, object]) -> Size:
    """Return the plugin's size if it gets there in one resize and then leaves the frame alone. Else return `size`."""
    try:
        once = plugin._preprocess_image(_Outline(size[1], size[0]), **kwargs)
        again = plugin._preprocess_image(once, **kwargs)
    except (AttributeError, TypeError):  # a plugin that does more than resize gets whole frames
        return size
    return (once.height, once.width) if again.resizes == once.resizes == 1 else size

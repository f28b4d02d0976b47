"""A backend for qwen-vl-utils and qwen-omni-utils.

`fetch_video` asks a backend for whole frames, works out a size, and resizes. Our backend hands it a promise instead,
so that upstream still picks the size, and each frame is resized as it is decoded.
"""

import functools
import importlib
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainfeed.errors import HookError
from trainfeed.reading import audio_spans, recording
from trainfeed.reading.reader import Reader, RunVideo
from trainfeed.reading.uint8 import shared_memory
from trainfeed.runtime.packages import require, version_of
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.index import Index, Ints

BACKEND = "trainfeed"
SAMPLE_FPS = "trainfeed_sample_fps"  # an attribute of the frames, for a caller that does not ask for their rate
# Set where the caller turns the frames back into uint8: the device for frames whose pixels are not needed.
_blank_device: ContextVar[str | None] = ContextVar("blank_device", default=None)


@contextmanager
def as_uint8(shapes_suffice: bool) -> Iterator[None]:
    token = _blank_device.set("meta" if shapes_suffice else "cpu")
    try:
        yield
    finally:
        _blank_device.reset(token)


class _Promise:
    def __init__(self, video: RunVideo, frames: Ints, sample_fps: float) -> None:
        self._video, self._frames, self._sample_fps = video, frames, sample_fps
        self.size = video.index.picture.size
        self.shape = (len(frames), 3, *self.size)

    def float(self) -> torch.Tensor:
        device = _blank_device.get()
        with self._video as video:
            is_in_the_batch = device == "meta" and recording.current().light  # these very bytes
            if is_in_the_batch and shared_memory.is_of_use():
                video.allocate, video.gather = shared_memory.allocate, shared_memory.gather
            # Floats are a copy. Of those who get the bytes, only a template that we know is sure not to write to them.
            pixels = video.frames(self._frames, self.size, will_write=device == "cpu")
        if pixels is None:
            frames = torch.zeros(len(self._frames), 3, *self.size, dtype=torch.uint8, device=device)
        else:
            frames = shared_memory.as_tensor(pixels).permute(0, 3, 1, 2)
        frames = frames if device else frames.to(torch.float32, memory_format=torch.contiguous_format)
        setattr(frames, SAMPLE_FPS, self._sample_fps)
        return frames


class _Failure:
    """Raises once it is past the handler that would swallow the cause and try torchvision."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    @property
    def shape(self) -> tuple[int, ...]:
        raise self._error


def serve(patches: Patches, reader: Reader, package: ModuleType) -> None:
    module = importlib.import_module(require(package, "fetch_video").__module__)
    if "return_video_metadata" not in inspect.signature(module.fetch_video).parameters:
        name = package.__name__.replace("_", "-")
        raise HookError(f"{name} {version_of(name)} is too old for trainfeed. Run: pip install -U {name}")
    backends = require(module, "VIDEO_READER_BACKENDS")
    patches.register(backends, BACKEND, functools.partial(_read, module, reader))
    patches.wrap(module, "get_video_reader_backend", lambda _: BACKEND)
    stock = require(module, "transforms")
    functional = SimpleNamespace(
        **{**vars(stock.functional), "resize": functools.partial(_resize, stock.functional.resize)}
    )
    patches.replace(module, "transforms", SimpleNamespace(**{**vars(stock), "functional": functional}))
    patches.replace(module.logger, "filters", [*module.logger.filters, _is_news])
    if hasattr(package, "process_audio_info"):
        patches.wrap_everywhere(
            package, "process_audio_info", functools.partial(audio_spans.process_audio_info, reader)
        )


def _is_news(record: logging.LogRecord) -> bool:
    """A clip with fewer frames than the rate asks for gives all that it has. That needs no line for each sample."""
    return not str(record.msg).startswith("smart_nframes: nframes")


def _resize(original: Original, video: object, size: list[int], *args: object, **kwargs: object) -> object:
    if not isinstance(video, _Promise):
        return original(video, size, *args, **kwargs)
    video.size = size[0], size[1]
    return video


def _read(
    module: ModuleType, reader: Reader, element: dict[str, Any]
) -> tuple[_Promise | _Failure, dict[str, object], float]:
    video = None
    try:
        video = reader.open(element["video"], default_fps=element.get("sample_fps", module.FPS))
        index, fps = video.index, float(video.index.fps)
        first, last = _span(module, element, index)
        total = last - first + 1
        # Upstream refuses fewer frames than make one patch. They are repeated instead, as for a list of images.
        count = module.smart_nframes(element, total_frames=max(total, module.FRAME_FACTOR), video_fps=fps)
        frames = video.sample(torch.linspace(first, last, count).round().long().numpy()).clip(first, last)
    except Exception as error:
        if video is not None:
            video.close()
        return _Failure(error), {}, 0.0
    metadata = {
        "fps": fps,
        "frames_indices": index.positions(frames),
        "total_num_frames": total,
        "video_backend": BACKEND,
    }
    sample_fps = count / total * fps
    return _Promise(video, frames, sample_fps), metadata, sample_fps


def _span(module: ModuleType, element: dict[str, Any], index: Index) -> tuple[int, int]:
    """The first and last frame between `video_start` and `video_end`."""
    start, end, everything = element.get("video_start"), element.get("video_end"), np.arange(len(index))
    if (start is None and end is None) or index.positions(everything) == everything.tolist():
        first, last, _ = module.calculate_video_frame_range(element, len(index), float(index.fps))
        return first, last
    inside = everything[(index.timestamps >= (start or 0)) & (index.timestamps <= (np.inf if end is None else end))]
    if not len(inside):
        raise ValueError(f"No frame lies between video_start {start} and video_end {end}.")
    return int(inside[0]), int(inside[-1])

"""Adds our reader as a backend of qwen-vl-utils and qwen-omni-utils.

`fetch_video` asks a backend for full-size frames, works out a size, and resizes. Our backend returns `_LazyFrames`
instead, so that upstream still picks the size, and each frame is resized as it is decoded.
"""

import functools
import importlib
import inspect
import logging
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainfeed.errors import HookError
from trainfeed.reading import audio_spans, recording, uint8
from trainfeed.reading.reader import Reader, RunVideo
from trainfeed.runtime.packages import require, version_of
from trainfeed.runtime.patching import Original, Patches, holding
from trainfeed.video.index import Index, Ints

BACKEND = "trainfeed"
SAMPLE_FPS = "trainfeed_sample_fps"  # an attribute of the frames, for a caller that does not ask for their rate
POSITIONS = "trainfeed_positions"  # another, for a caller that changes `frames_indices`
# Set where the caller turns the frames back into uint8: the device for frames whose pixels are not needed.
_blank_device: ContextVar[str | None] = ContextVar("blank_device", default=None)


def as_uint8(shapes_suffice: bool) -> AbstractContextManager[object]:
    """Make `fetch_video` return uint8 frames. With `shapes_suffice`, frames that are not decoded are meta tensors."""
    return holding(_blank_device, "meta" if shapes_suffice else "cpu")


class _LazyFrames:
    """Takes the place of the frames in `fetch_video`. It decodes them when `float` is called, after the resize."""

    def __init__(self, video: RunVideo, frames: Ints, sample_fps: float) -> None:
        self._video, self._frames, self._sample_fps = video, frames, sample_fps
        self.size = video.index.picture.size
        self.shape = (len(frames), 3, *self.size)

    def float(self) -> torch.Tensor:
        device = _blank_device.get()
        with self._video as video:
            is_in_the_batch = device == "meta" and recording.current().light  # the batch will hold these bytes
            if is_in_the_batch and uint8.can_share_memory():
                video.allocate, video.gather = uint8.allocate_shared, uint8.gather_shared
            # Floats are a copy. Any caller that gets the bytes may write to them, except a template that we know.
            pixels = video.frames(self._frames, self.size, will_write=device == "cpu")
        if pixels is None:
            frames = torch.zeros(len(self._frames), 3, *self.size, dtype=torch.uint8, device=device)
        else:
            frames = uint8.as_tensor(pixels).permute(0, 3, 1, 2)
        frames = frames if device else frames.to(torch.float32, memory_format=torch.contiguous_format)
        setattr(frames, SAMPLE_FPS, self._sample_fps)
        setattr(frames, POSITIONS, video.index.positions(self._frames))
        return frames


class _DeferredError:
    """Holds an error, and raises it after upstream's handler, which would hide the cause and try torchvision."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    @property
    def shape(self) -> tuple[int, ...]:
        raise self._error


def install(patches: Patches, reader: Reader) -> None:
    """Make our reader the video backend of qwen-vl-utils and qwen-omni-utils when they are imported."""
    for package in ("qwen_vl_utils", "qwen_omni_utils"):
        patches.when_imported(package, functools.partial(_patch, patches, reader))


def _patch(patches: Patches, reader: Reader, package: ModuleType) -> None:
    module = importlib.import_module(require(package, "fetch_video").__module__)
    if "return_video_metadata" not in inspect.signature(module.fetch_video).parameters:
        name = package.__name__.replace("_", "-")
        raise HookError(f"{name} {version_of(name)} is too old for trainfeed. Run: pip install -U {name}")
    backends = require(module, "VIDEO_READER_BACKENDS")
    patches.register(backends, BACKEND, functools.partial(_read, module, reader))
    patches.wrap(module, "get_video_reader_backend", lambda _: BACKEND)
    stock = require(module, "transforms")
    resize = functools.partial(_resize, stock.functional.resize)
    functional = SimpleNamespace(**{**vars(stock.functional), "resize": resize})
    patches.replace(module, "transforms", SimpleNamespace(**{**vars(stock), "functional": functional}))
    patches.replace(module.logger, "filters", [*module.logger.filters, _should_log])
    if hasattr(package, "process_audio_info"):
        with_spans = functools.partial(audio_spans.process_audio_info, reader)
        patches.wrap_everywhere(package, "process_audio_info", with_spans)


def _should_log(record: logging.LogRecord) -> bool:
    """Filter out the warning, repeated for each sample, that a clip has fewer frames than the rate asks for."""
    return record.funcName != "smart_nframes"


def _resize(original: Original, video: object, size: list[int], *args: object, **kwargs: object) -> object:
    if not isinstance(video, _LazyFrames):
        return original(video, size, *args, **kwargs)
    video.size = size[0], size[1]
    return video


def _read(
    module: ModuleType, reader: Reader, element: dict[str, Any]
) -> tuple[_LazyFrames | _DeferredError, dict[str, object], float]:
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
        return _DeferredError(error), {}, 0.0
    positions = index.positions(frames)
    metadata = {"fps": fps, "frames_indices": positions, "total_num_frames": total, "video_backend": BACKEND}
    sample_fps = count / total * fps
    return _LazyFrames(video, frames, sample_fps), metadata, sample_fps


def _span(module: ModuleType, element: dict[str, Any], index: Index) -> tuple[int, int]:
    """Return the first and last frame between `video_start` and `video_end`."""
    start, end, everything = element.get("video_start"), element.get("video_end"), np.arange(len(index))
    if (start is None and end is None) or index.positions(everything) == everything.tolist():
        first, last, _ = module.calculate_video_frame_range(element, len(index), float(index.fps))
        return first, last
    inside = everything[(index.timestamps >= (start or 0)) & (index.timestamps <= (np.inf if end is None else end))]
    if not len(inside):
        raise ValueError(f"No frame lies between video_start {start} and video_end {end}.")
    return int(inside[0]), int(inside[-1])

"""transformers' table of video decoders, which serves every processor that is given paths."""

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch

from trainfeed.errors import VideoError
from trainfeed.reading.reader import Reader
from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.source import SourceLike

_RETURN_TENSORS = ("torchvision", "torchcodec")  # channels first; the others return arrays, channels last


def serve(patches: Patches, reader: Reader, module: ModuleType) -> None:
    decoders = require(module, "VIDEO_DECODERS")
    for name in list(decoders):
        patches.register(decoders, name, functools.partial(_decode, reader, module, name))
    patches.wrap_everywhere(module, "load_video", _name_a_missing_file)


def _name_a_missing_file(original: Original, /, video: object, *args: object, **kwargs: object) -> object:
    if isinstance(video, str) and "://" not in video and not os.path.isfile(video):
        raise VideoError(f"Cannot read video {video!r}: No such file or directory", video)
    return original(video, *args, **kwargs)


def _decode(
    reader: Reader,
    module: ModuleType,
    name: str,
    /,
    video_path: SourceLike,
    sample_indices_fn: Callable[..., Sequence[int]],
    **kwargs: object,
) -> tuple[object, object]:
    with reader.open(video_path) as video:
        index = video.index
        height, width = index.picture.size
        facts = {"total_num_frames": len(index), "fps": float(index.fps), "duration": float(index.duration)}
        metadata = module.VideoMetadata(**facts, video_backend=name)
        metadata.height, metadata.width = height, width
        frames = video.sample(np.asarray(sample_indices_fn(metadata=metadata, **kwargs)))
        pixels = video.frames(frames)
    metadata.frames_indices = np.asarray(index.positions(frames))
    if pixels is None:
        pixels = np.zeros((len(frames), height, width, 3), np.uint8)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() if name in _RETURN_TENSORS else pixels, metadata

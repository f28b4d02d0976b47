"""Has Qwen's video processors cut patches in uint8, and makes the one float copy at the end. The values are equal."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches

PROCESSORS = {"qwen2_vl": "Qwen2VLVideoProcessor", "qwen3_vl": "Qwen3VLVideoProcessor"}
_SCALING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_PIXELS = "pixel_values_videos"
_CHUNK = 1 << 18  # values at a time, so that the passes over them stay in the CPU's cache


def serve(patches: Patches, name: str, module: ModuleType) -> None:
    patches.wrap(require(module, name), "_preprocess", _in_uint8)


def _in_uint8(original: Original, processor: Any, /, videos: list[torch.Tensor], *args: object, **kwargs: Any) -> Any:
    suits = all(torch.is_tensor(video) and video.dtype == torch.uint8 and not video.is_cuda for video in videos)
    if args or not suits or not all(name in kwargs for name in _SCALING) or not kwargs["do_normalize"]:
        return original(processor, videos, *args, **kwargs)
    unscaled = {**kwargs, "do_rescale": False, "do_normalize": False}
    pieces: Iterable[torch.Tensor]
    if kwargs.get("do_resize", True) or videos[0].is_meta or kwargs.get("return_tensors") not in (None, "pt"):
        result = original(processor, videos, **unscaled)
        pieces = [torch.as_tensor(result[_PIXELS])]
    else:
        # Patches are ordered by time first, so a long video can be cut a few frames at a time, in little memory.
        result = original(processor, [torch.empty_like(video, device="meta") for video in videos], **unscaled)
        slices = (part for video in videos for part in video.split(kwargs["temporal_patch_size"]))
        pieces = (torch.as_tensor(original(processor, [part], **unscaled)[_PIXELS]) for part in slices)
    if videos[0].is_meta:
        result[_PIXELS] = result[_PIXELS].float()
        return result

    # NumPy asks the kernel for huge pages, so filling an array of this size takes fewer page faults.
    floats, start = np.empty(result[_PIXELS].shape, np.float32), 0
    scaling, rows = [kwargs[name] for name in _SCALING], max(_CHUNK // floats.shape[1], 1)
    for chunk in (chunk for piece in pieces for chunk in piece.split(rows)):
        scaled = processor.rescale_and_normalize(chunk.reshape(len(chunk), videos[0].shape[1], 1, -1), *scaling)
        floats[start : start + len(chunk)] = scaled.reshape(chunk.shape).numpy()
        start += len(chunk)
    result[_PIXELS] = torch.from_numpy(floats) if torch.is_tensor(result[_PIXELS]) else floats
    return result

"""Has Qwen's video processors cut patches in uint8, and makes the one float copy at the end. The values are equal."""

from collections.abc import Callable
from typing import Any

import torch

from trainfeed import patching

PROCESSORS = {"qwen2_vl": "Qwen2VLVideoProcessor", "qwen3_vl": "Qwen3VLVideoProcessor"}
_SCALING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_PIXELS, _GRID = "pixel_values_videos", "video_grid_thw"
_CHUNK = 1 << 18  # values at a time, so that the passes over them stay in the CPU's cache


def serve(name: str, module: Any) -> None:
    patching.wrap(patching.require(module, name), "_preprocess", _in_uint8)


def _in_uint8(original: Callable[..., Any], processor: Any, /, videos: Any, *args: Any, **kwargs: Any) -> Any:
    suits = all(torch.is_tensor(video) and video.dtype == torch.uint8 and not video.is_cuda for video in videos)
    if args or not suits or not all(name in kwargs for name in _SCALING) or not kwargs["do_normalize"]:
        return original(processor, videos, *args, **kwargs)
    result = original(processor, videos, **{**kwargs, "do_rescale": False, "do_normalize": False})
    patches, scaling = torch.as_tensor(result[_PIXELS]), [kwargs[name] for name in _SCALING]
    floats = torch.empty(patches.shape, dtype=torch.float32, device=patches.device)
    if not patches.is_meta:
        rows = max(_CHUNK // patches.shape[1], 1)
        for source, target in zip(patches.split(rows), floats.split(rows), strict=True):
            by_channel = source.reshape(len(source), videos[0].shape[1], 1, -1)
            target.copy_(processor.rescale_and_normalize(by_channel, *scaling).view_as(target))
    result[_PIXELS] = floats if torch.is_tensor(result[_PIXELS]) else floats.numpy()
    return result

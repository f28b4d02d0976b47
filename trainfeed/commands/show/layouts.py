"""Turns a batch's pixel tensors back into pictures, by undoing what the processor did."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from trainfeed.video.convert import Pixels, Size

if TYPE_CHECKING:
    from transformers import BaseImageProcessor as Processor

_KEYS = {"video": "pixel_values_videos", "image": "pixel_values"}
_CUTS_PATCHES = ("Qwen2VL", "Qwen3VL")  # how their classes' names start. Others order a patch's values differently
_CHANNELS = 3


@dataclass(frozen=True)
class Pictures:
    """A video's frames, or one image. A picture is computed only if it is shown."""

    count: int
    size: Size
    at: Callable[[int], Pixels]
    tokens: int | None = None
    together: int = 1  # the frames that share their tokens


def pictures_in(batch: Mapping[str, object], kind: Literal["video", "image"], processors: object) -> list[Pictures]:
    """Return each video or image in the batch. The list is empty if there is none, or if their layout is not known."""
    values, grids = batch.get(_KEYS[kind]), batch.get(f"{kind}_grid_thw")
    processor = getattr(processors, f"{kind}_processor", None) or getattr(processors, "image_processor", None)
    if not isinstance(values, torch.Tensor) or processor is None or not hasattr(processor, "image_mean"):
        return []
    if any(parent.__name__.startswith(_CUTS_PATCHES) for parent in type(processor).__mro__):
        return _from_patches(values, grids, processor, kind == "video") if isinstance(grids, torch.Tensor) else []
    if values.dim() < 4 or values.shape[-3] != _CHANNELS or (kind == "video" and values.dim() != 5):
        return []
    groups = values if kind == "video" else values.reshape(-1, 1, *values.shape[-3:])
    size = values.shape[-2], values.shape[-1]
    return [Pictures(len(group), size, functools.partial(_frame, group, processor)) for group in groups]


def _from_patches(values: torch.Tensor, grids: torch.Tensor, processor: "Processor", is_video: bool) -> list[Pictures]:
    side, depth, merge = processor.patch_size, processor.temporal_patch_size, processor.merge_size
    found = []
    for patches, (times, rows, columns) in zip(values.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        cut = patches.reshape(times, rows // merge, columns // merge, merge, merge, _CHANNELS, depth, side, side)
        # To time, frame, channel, then the three parts of the height and the three of the width.
        frames = cut.permute(0, 6, 5, 1, 3, 7, 2, 4, 8)
        size = rows * side, columns * side
        at = functools.partial(_joined, frames, size, processor)
        found.append(Pictures(times * depth if is_video else 1, size, at, len(patches) // merge**2, depth))
    return found


def _joined(frames: torch.Tensor, size: Size, processor: "Processor", at: int) -> Pixels:
    return _unscaled(frames[divmod(at, frames.shape[1])].reshape(_CHANNELS, *size), processor)


def _frame(frames: torch.Tensor, processor: "Processor", at: int) -> Pixels:
    return _unscaled(frames[at], processor)


def _unscaled(picture: torch.Tensor, processor: "Processor") -> Pixels:
    values = picture.float().permute(1, 2, 0)
    if processor.do_normalize:
        values = values * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        values = values / processor.rescale_factor
    pixels: Pixels = values.round().clamp(0, 255).to(torch.uint8).numpy()
    return pixels

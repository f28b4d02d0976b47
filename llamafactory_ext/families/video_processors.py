"""Fixes LLaMA-Factory's calls to the video processors of transformers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from trainfeed.errors import SettingsError
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original, Patches

# These stack a batch's videos, so all must have the same number of frames. Their models see only a list of frames.
_STACKING = ("Gemma4VideoProcessor", "LlavaNextVideoVideoProcessor")


def install(patches: Patches, module: ModuleType) -> None:
    """Patch the base class of the video processors."""
    patches.wrap(module.BaseVideoProcessor, "__call__", _process)


def _process(original: Original, processor: object, /, videos: Any, **kwargs: Any) -> Any:
    """Drop the argument `images=None`, which transformers 5 refuses, and join videos of different lengths."""
    if kwargs.get("images") is None:
        kwargs.pop("images", None)
    is_frame_lists = isinstance(videos, list) and all(isinstance(video, list) for video in videos)
    if type(processor).__name__ not in _STACKING or not is_frame_lists or len(set(map(len, videos))) <= 1:
        return original(processor, videos, **kwargs)
    metadata = kwargs.pop("video_metadata", None)
    parts = [
        original(processor, [video], video_metadata=metadata and [metadata[at]], **kwargs)
        for at, video in enumerate(videos)
    ]
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(values: list[Any]) -> object:
    """Join tensors of frames into one long video. Anything else has one item for each video."""
    if torch.is_tensor(values[0]) and values[0].dim() > 1:
        return torch.cat(values, dim=1)
    return [value[0] for value in values]


def glm4v_inputs(
    original: Original, plugin: object, /, images: object, videos: Sequence[object], audios: object, processor: Any
) -> object:
    """Call GLM-4V's processor as it expects since transformers 4.57, and return the timestamps that it used to."""
    read: dict[str, Any] = {}

    def keep(regularize: Original, /, *args: object, **kwargs: object) -> object:
        read.update(regularize(*args, **kwargs))
        return read

    def stamp(position: float) -> str:
        frame: str = processor.replace_frame_token_id(position / getattr(processor, "video_fps", 2.0))
        return frame.rpartition("<|end_of_image|>")[2]

    def preprocess(process: Original, /, videos: object, **kwargs: Any) -> object:
        if "total_frames" not in (kwargs.get("video_metadata") or [{}])[0]:  # the call is no longer the old one
            return process(videos, **kwargs)
        if "frames_indices" not in read or not hasattr(processor, "replace_frame_token_id"):
            raise SettingsError(
                "GLM-4V cannot train on video with these versions. Upgrade to LLaMA-Factory 0.9.5 and transformers 5.6."
            )
        timestamps = [list(map(stamp, positions[::2])) for positions in read["frames_indices"]]
        return {**process(videos, do_sample_frames=False, return_tensors="pt"), "timestamps": timestamps}

    if not videos or not hasattr(processor.video_processor, "_decode_and_sample_videos"):  # the old call still works
        return original(plugin, images, videos, audios, processor)
    with (
        patching.wrapped(plugin, "_regularize_videos", keep),
        patching.wrapped(processor.video_processor, "preprocess", preprocess),
    ):
        return original(plugin, images, videos, audios, processor)

"""Makes the Qwen-VL plugins read a fitted video in the shape that its name gives, for both tokens and pixels."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from llamafactory_ext.video import av_facade
from trainfeed.rows import video_names
from trainfeed.rows.fit_videos import VideoShape
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.patching import Original
from trainfeed.video.frame_plan import spread

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import Qwen2VLPlugin

COUNTS_TOKENS = "_get_qwen_video_grid_metadata"  # from version 0.9.5


def read_fitted(original: Original, plugin: "Qwen2VLPlugin", /, videos: Sequence[object], **options: float) -> Row:
    """Read each video in its fitted shape. The wrappers further in get the names without their fit marks."""
    joined: Row = original(plugin, [], **options)
    for video, fit in map(video_names.split_fit, videos):
        if fit is None:
            read = original(plugin, [video], **options)
        elif isinstance(video, list):
            read = _read_list(original, plugin, video, fit, options)
        else:
            frames = min(fit.frames, options["video_maxlen"])
            own = {"video_maxlen": frames, "image_min_pixels": 0, "image_max_pixels": sys.maxsize}
            with av_facade.resizing((fit.height, fit.width)):
                read = original(plugin, [video], **{**options, **own})
        for name, values in read.items():
            joined[name] += values
    return joined


def _read_list(original: Original, plugin: "Qwen2VLPlugin", frames: list[object], fit: VideoShape, options: Row) -> Row:
    """Read a list of frames in its fitted shape. The frames that stay keep their times."""
    chosen, fps = spread(len(frames), min(fit.frames, len(frames))).tolist(), options["video_fps"]
    read: Row = original(plugin, [[frames[at] for at in chosen]], **options)
    own = {
        "videos": [frame.resize((fit.width, fit.height)) for frame in read["videos"][0]],
        "fps_per_video": fps * len(chosen) / len(frames),
        "durations": len(frames) / fps,
        "frames_indices": chosen,
    }
    return {name: [own[name]] if name in own else values for name, values in read.items()}


def count_fitted(original: Original, plugin: "Qwen2VLPlugin", /, videos: Sequence[object], processor: Any) -> Any:
    """Return the token grids of the fitted videos, or None to make the plugin count from the frames themselves."""
    counts = []
    for video, fit in map(video_names.split_fit, videos):
        if fit is None:
            counts.append(original(plugin, [video], processor))
            continue
        frames = min(fit.frames, processor.video_maxlen)
        own = {"video_maxlen": frames, "video_min_pixels": 0, "video_max_pixels": sys.maxsize}
        with av_facade.resizing((fit.height, fit.width)):
            counts.append(original(plugin, [video], SimpleNamespace(**{**vars(processor), **own})))
    if not counts or None in counts:
        return None
    return {
        **counts[0],
        "video_grid_thw": torch.cat([count["video_grid_thw"] for count in counts]),
        "frames_indices": [indices for count in counts for indices in count["frames_indices"]],
    }

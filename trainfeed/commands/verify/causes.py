"""Lists the known reasons why a row can differ between stock and trainfeed."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from trainfeed.reading.reader import RunVideo
from trainfeed.settings import Settings
from trainfeed.video.sources.stored import Stored
from trainfeed.video.track import Track

_BT_709, _FULL_RANGE = 1, 2  # FFmpeg's AVColorSpace and AVColorRange


class Cause(NamedTuple):
    """One reason for a difference: a trainfeed setting, or a bug in stock."""

    text: str
    is_setting: bool = False
    can_stop_stock: bool = False
    only_in: str | None = None  # a framework


_IN_LF = "LLaMA-Factory"
CAUSES = {
    "fitted": Cause("fit_videos gave this row fewer or smaller frames, to fit the length limit", True, True),
    "fast": Cause("video_sampling: fast replaces each frame with a nearby one that decodes faster", True),
    "jpeg": Cause("video_cache_format: jpeg changes the pixels a little", True),
    "damaged": Cause("the video is damaged, so stock fails on it or takes other frames", can_stop_stock=True),
    "one frame": Cause("the video has one frame, so stock trains another row in its place", False, True, "ms-swift"),
    "hidden frames": Cause(
        "the video was cut without re-encoding, and stock counts frames that are never shown", can_stop_stock=True
    ),
    "no frame count": Cause(
        "the video's header has no true frame count, as in MKV and WebM, so stock takes only the first frames",
        only_in=_IN_LF,
    ),
    "rotation": Cause("the video is rotated, and stock ignores the rotation", only_in=_IN_LF),
    "variable rate": Cause("the video has a variable frame rate, and stock takes its times from the average rate"),
    "several videos": Cause("the row has several videos, and stock mixes up their frame counts", False, True, _IN_LF),
    "time positions": Cause(
        "this version of transformers gives Qwen2-VL's or Qwen2.5-VL's frames, or the text after them, wrong times"
    ),
    "omni": Cause("stock can cut a Qwen Omni model's sound wrongly, or give its tokens wrong times", False, True),
    "family": Cause("stock fails on some videos of this model family, or gives them to other rows", False, True),
    "neat packing": Cause("stock's neat_packing lets the rows of a pack see each other in Qwen3.5", False, True),
    "kto": Cause("stock's KTO gives the model neither its video nor its positions", False, True, _IN_LF),
    "colors": Cause("the video is BT.709 or full range, and stock's decoder can convert it to the wrong colors"),
}


def of_settings(settings: Settings) -> list[str]:
    """Return the keys of `CAUSES` that apply to every video."""
    is_jpeg = settings.video_cache_dir is not None and settings.video_cache_format == "jpeg"
    return [key for key, applies in (("fast", settings.video_sampling == "fast"), ("jpeg", is_jpeg)) if applies]


def of_run(model_type: str, options: Mapping[str, object], has_video: bool) -> list[str]:
    """Return the keys of `CAUSES` that apply to this model and the framework's `options`."""
    applies = {
        "time positions": has_video and model_type.startswith(("qwen2_vl", "qwen2_5_vl")),
        "family": has_video and model_type.startswith(("internvl", "glm4", "gemma4", "llava")),
        "neat packing": model_type.startswith("qwen3_5") and options.get("neat_packing"),
        "kto": options.get("stage") == "kto",
        "omni": "_omni" in model_type,
    }
    return [key for key, is_true in applies.items() if is_true]


def form_that_stock_lacks(video: RunVideo) -> str | None:
    """Return the kind of source if stock cannot read it, or else None."""
    if video.folder is not None:
        return "a folder of frames"
    if video.fragment.span is not None:
        return "a segment of a video"
    if isinstance(video.source.data, Stored) and not video.source.name.startswith(("http://", "https://")):
        return "a video in an archive, a table or an object store"
    return None


def of_video(video: RunVideo) -> list[str]:
    """Return the keys of `CAUSES` that apply to this open video."""
    index = video.index
    with closing(Track(video.source, "best")) as track:
        counted, codec = track.stream.frames, track.stream.codec_context
        has_other_colors = codec.colorspace == _BT_709 or codec.color_range == _FULL_RANGE
    applies = {
        "one frame": len(index) == 1,
        "hidden frames": counted > len(index),
        "no frame count": counted < len(index),
        "rotation": index.picture.is_turned,
        "variable rate": bool(np.any(np.abs(index.timestamps * float(index.fps) - np.arange(len(index))) >= 0.5)),
        "colors": has_other_colors,
    }
    return [key for key, is_true in applies.items() if is_true]

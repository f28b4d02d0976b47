"""Finds the videos that ms-swift's rows name, and keeps its templates from copying their pixels."""

import os
from typing import Any

import torch

from swift_ext.modules import swift_module
from trainfeed.reading.hooks import qwen_utils
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8.processors import PROCESSORS
from trainfeed.reading.uint8.tensor import is_light
from trainfeed.rows.columns import video_names
from trainfeed.runtime.patching import Original
from trainfeed.video.sources import places
from trainfeed.video.sources.source import SourceLike

_PIXELS = "pixel_values_videos"
_LEAST_BASE64 = 256  # characters; no video is shorter


def encode(session: ReadingSession, original: Original, template: Any, /, inputs: Any) -> object:
    """Encode a row, and notice if another reader opens its videos. Text models and inference engines are exempt."""
    is_read_here = template.model_meta.is_multimodal and template.mode not in ("vllm", "lmdeploy", "sglang")
    with session.checking_reader(map(video_names.restore_frames, inputs.videos) if is_read_here else ()):
        return original(template, inputs)


def locate(text: str) -> SourceLike:
    """Find a video as ms-swift's `load_file` does, but without reading a file or a URL into memory."""
    vision, text = swift_module("vision"), text.strip().removeprefix("file://")
    if places.is_elsewhere(text):
        return text
    # Not ms-swift's own check, whose `abspath` names another file where `..` follows a symbolic link.
    rooted = os.path.expanduser(os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), text))
    for path in (text, rooted):
        if os.path.exists(path):
            return path
    # A missing file's name may happen to decode as base64.
    if not text.startswith("data:") and (len(text) < _LEAST_BASE64 or "." in text):
        return rooted
    try:
        data: SourceLike = vision.load_file(text)
    except (ValueError, AssertionError) as error:
        raise OSError(f"it is neither a file, a URL nor base64 ({error})") from error
    return data


def keep_uint8(original: Original, template: Any, /, *args: object, **kwargs: object) -> Any:
    """Keep the frames as uint8. These templates turn them back into uint8, so the float copy is not needed."""
    processor = type(getattr(template.processor, "video_processor", None)).__name__
    is_qwen = type(template).__module__ == swift_module("qwen_templates").__name__ and processor in PROCESSORS.values()
    with qwen_utils.as_uint8(shapes_suffice=is_qwen):
        return original(template, *args, **kwargs)


def join_without_copy(original: Original, template: Any, /, batch: list[dict[str, Any]]) -> Any:
    """Collate a batch's only video without concatenating it: that would copy up to half a gigabyte."""
    videos = [sample[_PIXELS] for sample in batch if sample.get(_PIXELS) is not None]
    if len(videos) != 1 or is_light(videos[0]) or videos[0].is_meta:
        return original(template, batch)
    (pixels,) = videos
    if pixels.is_inference():  # as ms-swift encodes it. Autograd refuses that tensor, but not another on its memory
        pixels = torch.from_dlpack(pixels)
    return {**original(template, [{**sample, _PIXELS: None} for sample in batch]), _PIXELS: pixels}

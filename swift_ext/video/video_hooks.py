"""Finds and loads the media that ms-swift's rows name, and keeps its templates from copying video pixels."""

import functools
import os
from typing import Any

import torch
from PIL import Image

from swift_ext.modules import swift_module
from trainfeed.reading import media_files, qwen_utils
from trainfeed.reading.retries import Retries
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8 import PROCESSORS, is_light
from trainfeed.rows import video_names
from trainfeed.runtime.patching import Original
from trainfeed.video.sources import places
from trainfeed.video.sources.source import SourceLike

_PIXELS = "pixel_values_videos"
_LEAST_BASE64 = 256  # characters; no video is shorter
_MAX_PATH = 2000  # ms-swift takes anything longer for base64


def encode(session: ReadingSession, original: Original, template: Any, /, inputs: Any) -> object:
    """Encode a row, and notice if another reader opens its videos. Text models and inference engines are exempt."""
    is_read_here = template.model_meta.is_multimodal and template.mode not in ("vllm", "lmdeploy", "sglang")
    with session.checking_reader(map(video_names.restore_frames, inputs.videos) if is_read_here else ()):
        return original(template, inputs)


def locate(text: str) -> SourceLike:
    """Find a video as ms-swift's `load_file` does, but without reading a file or a URL into memory."""
    vision, text = swift_module("vision"), text.strip().removeprefix("file://")
    if places.is_url_or_reference(text):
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


def _local_path(media: object) -> str | None:
    """Return the path where ms-swift looks for the file, or None for a URL, base64 or bytes."""
    if not isinstance(media, str) or len(media) > _MAX_PATH or "." not in media[-8:]:
        return None
    if "://" in media or media.startswith("data:"):
        return None
    place = locate(media)
    return place if isinstance(place, str) else None


def load(session: ReadingSession, kind: media_files.Kind, original: Original, /, *args: Any, **kwargs: Any) -> object:
    """Load an image or audio file with retries, also from an archive, and name it in errors."""
    media, rest = (args[0], args[1:]) if args else (kwargs.pop(kind, None), ())
    path = _local_path(media)

    def decoded() -> object:
        found = session.archived.file_or_itself(media)
        if now := _local_path(found):
            os.stat(now)  # ms-swift would take the name of a missing file for base64, if it can
        result = original(found, *rest, **kwargs)
        if isinstance(result, Image.Image):
            result.load()  # PIL would put it off until code that knows no names
        return result

    return media_files.read(session.retries, kind, media, decoded, path)


def fetch_frame(retries: Retries, original: Original, /, element: Any, *args: object, **kwargs: object) -> object:
    """Read a frame with retries, and name it in errors. A row's images are loaded by now, so a path is a frame."""
    fetch = functools.partial(original, element, *args, **kwargs)
    frame = element.get("image")
    return media_files.read(retries, "frame", frame, fetch) if isinstance(frame, str) else fetch()


def restore_frame_lists(original: Original, template: object, /, inputs: Any, *args: Any, **kwargs: Any) -> object:
    """Turn each list of frames that was stored as text back into a list."""
    if inputs.videos:
        inputs.videos = [video_names.restore_frames(video) for video in inputs.videos]
    return original(template, inputs, *args, **kwargs)

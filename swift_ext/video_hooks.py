"""How ms-swift names videos, and which of its templates we serve."""

import os
from typing import Any

from swift_ext.homes import home
from trainfeed.reading import qwen_utils
from trainfeed.reading.patchify import PROCESSORS
from trainfeed.runtime.patching import Original
from trainfeed.video.source import SourceLike

_PIXELS = "pixel_values_videos"
_OWN_READERS = {"keye": "keye-vl-utils", "ovis2": "moviepy", "ixcomposer2": "the model's own code"}


def own_reader(template: str) -> str | None:
    return next((reader for prefix, reader in _OWN_READERS.items() if template.startswith(prefix)), None)


def locate(text: str) -> SourceLike:
    """As ms-swift's `load_file` does, except that a local file is not read into memory."""
    vision, text = home("vision"), text.strip().removeprefix("file://")
    if not text.startswith(("http://", "https://")):
        if path := vision._check_path(text):
            return str(path)
        if "." in text[-8:] and not text.startswith("data:"):  # a missing file whose name happens to decode as base64
            return os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), text)
    try:
        data: SourceLike = vision.load_file(text)
    except (ValueError, AssertionError) as error:
        raise OSError(f"it is neither a file, a URL nor base64 ({error})") from error
    return data


def keep_uint8(original: Original, template: Any, /, *args: object, **kwargs: object) -> Any:
    """These templates turn the frames back into uint8, so the float copy can be left out."""
    processor = type(getattr(template.processor, "video_processor", None)).__name__
    is_qwen = type(template).__module__ == home("qwen_templates").__name__ and processor in PROCESSORS.values()
    with qwen_utils.as_uint8(shapes_suffice=is_qwen):
        return original(template, *args, **kwargs)


def join_without_copy(original: Original, template: Any, /, batch: list[dict[str, Any]]) -> Any:
    """Concatenating a batch's only video would copy it, and it can be half a gigabyte."""
    videos = [sample[_PIXELS] for sample in batch if sample.get(_PIXELS) is not None]
    if len(videos) != 1:
        return original(template, batch)
    return {**original(template, [{**sample, _PIXELS: None} for sample in batch]), _PIXELS: videos[0]}

"""Makes ms-swift's templates say which image, frame or audio file they failed on."""

import functools
import os
from types import ModuleType
from typing import TYPE_CHECKING

from PIL import Image

from swift_ext.modules import swift_module
from swift_ext.video import video_hooks
from trainfeed.reading import media_files
from trainfeed.reading.retries import Retries
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.columns import video_names
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template

_MAX_PATH = 2000  # ms-swift takes anything longer for base64


def install(session: ReadingSession) -> None:
    """Patch the functions that load images, audio and frames."""
    patches = session.patches
    patches.wrap_everywhere(swift_module("vision"), "load_image", functools.partial(_load, session, "image"))
    patches.wrap_everywhere(swift_module("vision"), "load_audio", functools.partial(_load, session, "audio"))
    patches.wrap(swift_module("template").Template, "_preprocess_inputs", _restore_frame_lists)

    def patch(module: ModuleType) -> None:
        patches.wrap(module, "fetch_image", functools.partial(_fetch_frame, session.retries))

    for module in ("qwen_vl_utils.vision_process", "qwen_omni_utils.v2_5.vision_process"):
        patches.when_imported(module, patch)


def _local_path(media: object) -> str | None:
    """Return the path where ms-swift looks for the file, or None for a URL, base64 or bytes."""
    if not isinstance(media, str) or len(media) > _MAX_PATH or "." not in media[-8:]:
        return None
    if "://" in media or media.startswith("data:"):
        return None
    place = video_hooks.locate(media)
    return place if isinstance(place, str) else None


def _load(
    session: ReadingSession, kind: media_files.Kind, original: Original, /, *args: object, **kwargs: object
) -> object:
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


def _fetch_frame(
    retries: Retries, original: Original, /, element: dict[str, object], *args: object, **kwargs: object
) -> object:
    """Read a frame with retries, and name it in errors. A row's images are loaded by now, so a path is a frame."""
    fetch = functools.partial(original, element, *args, **kwargs)
    frame = element.get("image")
    return media_files.read(retries, "frame", frame, fetch) if isinstance(frame, str) else fetch()


def _restore_frame_lists(
    original: Original, template: "Template", /, inputs: "StdTemplateInputs", *args: object, **kwargs: object
) -> object:
    if inputs.videos:
        inputs.videos = [video_names.restore_frames(video) for video in inputs.videos]
    return original(template, inputs, *args, **kwargs)

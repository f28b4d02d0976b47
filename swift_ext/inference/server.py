"""Keeps the clients of `swift deploy` to the files and addresses that stock would read for them.

trainfeed's reader knows more kinds of name than ms-swift does, and its checks were not written for those.
"""

import os
from collections.abc import Mapping
from typing import Any

from swift_ext.modules import is_version_3, swift_module
from swift_ext.video import video_hooks
from trainfeed.errors import VideoError
from trainfeed.reading.reader import display_name
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources import fragments, places

_OUR_MARKS = "trainfeed-"  # references to bytes, fitted shapes and lists of frames


def install(patches: Patches, args: Any) -> None:
    """Patch `SwiftDeploy` and the templates."""
    patches.wrap(swift_module("template").Template, "_preprocess_inputs", _check_request)
    if hasattr(deploy := swift_module("deploy").SwiftDeploy, "_materialize_media"):
        patches.wrap(deploy, "_materialize_media", _keep_fragment)
    if is_version_3() and args.infer_backend == "pt":
        patches.set(deploy, "infer_async", _infer_async)  # stock passes this name on to the engine


def _check_request(original: Original, template: object, /, inputs: Any, *args: object, **kwargs: object) -> object:
    """Check a request's media here, where every route and every form of message has put them in the same lists."""
    if "video" in getattr(inputs, "chat_template_kwargs", ()):  # Qwen's templates would read that one, unchecked
        raise ValueError("Give a video in the request's videos or messages, not in its chat_template_kwargs.")
    _check([*inputs.videos, *inputs.audios])
    return original(template, inputs, *args, **kwargs)


def _check(media: object) -> None:
    if isinstance(media, list | tuple):
        for each in media:
            _check(each)
    elif isinstance(media, Mapping):  # our reader would open its "path", and ms-swift may have checked another key
        raise ValueError("Give a video or a sound as text: a file, a web address or base64.")
    elif isinstance(media, str) and not fragments.is_web(source := stock_source(media)):
        place = video_hooks.locate(source)  # under ROOT_IMAGE_DIR, it can still be a folder or an object in a store
        if isinstance(place, str) and not os.path.isfile(place):
            raise VideoError.unreadable(display_name(media), "there is no such file", "absent")


def stock_source(name: str) -> str:
    """Return the file, web address or base64 text that a client's name stands for, without its fragment.

    ms-swift's own checks must then pass on the result, since that is what will be opened. Raise VideoError for what
    only trainfeed could read: an object store, a reference to bytes, or a folder of frames.
    """
    source = name if os.path.isfile(name) else fragments.split(name)[0]
    text = source.strip().removeprefix("file://")
    is_other_scheme = places.scheme_of(text[:64]) not in (None, "http", "https")
    if text.startswith(_OUR_MARKS) or is_other_scheme or os.path.isdir(os.path.expanduser(text)):
        raise VideoError.unreadable(display_name(name), "a server takes only a file, a web address or the video itself")
    return source


def _keep_fragment(original: Original, /, value: Any, media_type: str, *args: object) -> object:
    """Let ms-swift check and download the file that a segment is cut from. A download would drop the fragment."""
    if media_type == "image" or not isinstance(value, str) or os.path.isfile(value):
        return original(value, media_type, *args)
    source, fragment = fragments.split(value)
    return original(source, media_type, *args) + (f"#{fragment}" if fragment else "")


async def _infer_async(pipeline: Any, /, *args: object, **kwargs: object) -> object:
    """Raise a bad request's error here. In the engine's only thread, it would end that thread."""
    pipeline.infer_engine.strict = False
    response = await pipeline.infer_engine.infer_async(*args, **kwargs)
    if isinstance(response, Exception):
        raise response
    return response

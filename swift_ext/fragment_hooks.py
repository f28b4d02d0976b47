"""Keeps ms-swift's own loaders from taking a whole file where a row names a span of it."""

import functools
from contextvars import ContextVar
from typing import Any

from swift_ext import old_omni
from swift_ext.homes import home
from trainfeed.errors import VideoError
from trainfeed.reading import omni, span_sound
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video import fragments

# While an Omni template reads a video: its name, `video_start` and `video_end`.
_video: ContextVar[tuple[Any, ...]] = ContextVar("video", default=())


def install(patches: Patches, reader: Reader) -> None:
    patches.wrap_everywhere(home("vision"), "load_audio", functools.partial(_cut_sound, reader))
    patches.wrap_everywhere(home("vision"), "load_file", _refuse_a_span)
    patches.wrap(home("template").Template, "_preprocess_inputs", _pair_sounds)
    patches.wrap(home("qwen_templates").Qwen2_5OmniTemplate, "replace_tag", _limit_sound)
    omni.install(patches)
    old_omni.install(patches, functools.partial(_cut_video_sound, reader))


def _limits_of(template: object, inputs: Any) -> tuple[float | None, ...]:
    is_omni = isinstance(template, home("qwen_templates").Qwen2_5OmniTemplate)  # others with sound have no such limits
    options = getattr(inputs, "chat_template_kwargs", {}) if is_omni else {}  # from version 4
    return options.get("video_start"), options.get("video_end")


def _pair_sounds(original: Original, template: object, /, inputs: Any) -> object:
    if inputs.audios and inputs.videos:
        inputs.audios = span_sound.paired(inputs.audios, inputs.videos, *_limits_of(template, inputs))
    return original(template, inputs)


def _limit_sound(original: Original, template: object, /, media_type: str, index: int, inputs: Any) -> object:
    is_file = media_type == "video" and isinstance(inputs.videos[index], str)
    token = _video.set((inputs.videos[index], *_limits_of(template, inputs)) if is_file else ())
    try:
        return original(template, media_type, index, inputs)
    finally:
        _video.reset(token)


def _cut_sound(reader: Reader, original: Original, /, audio: object, *args: object, **kwargs: object) -> object:
    if video := _video.get():
        audio = span_sound.whole_track(reader, span_sound.of_video(*video))
    return original(span_sound.or_itself(reader, audio), *args, **kwargs)


def _cut_video_sound(reader: Reader, original: Original, /, *args: object, **kwargs: object) -> object:
    return _cut_sound(reader, original, *args, **kwargs) if _video.get() else original(*args, **kwargs)


def _refuse_a_span(original: Original, /, path: object) -> object:
    """A download drops the fragment without a word. What we read never comes here with one."""
    if isinstance(path, str) and fragments.is_web(path) and fragments.split(path)[1]:
        name = display_name(path)
        cause = "this template reads the file with a loader of its own, which would take all of it (cut it first)"
        raise VideoError(f"Cannot read video {name!r}: {cause}", name)
    return original(path)

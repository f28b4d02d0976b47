"""Keeps ms-swift's own loaders from taking a whole file where a row names a span of it."""

import functools
from contextvars import ContextVar
from typing import Any

from swift_ext.modules import swift_module
from swift_ext.video import omni_v3
from trainfeed.errors import VideoError
from trainfeed.reading import audio_spans
from trainfeed.reading.hooks import model_fixes
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources import fragments

# While an Omni template reads a video: its name, `video_start` and `video_end`.
_video: ContextVar[tuple[Any, ...]] = ContextVar("video", default=())


def install(patches: Patches, reader: Reader) -> None:
    """Patch the audio and file loaders, and apply the fixes for Qwen Omni."""
    patches.wrap_everywhere(swift_module("vision"), "load_audio", functools.partial(_cut_audio, reader))
    patches.wrap_everywhere(swift_module("vision"), "load_file", _refuse_a_span)
    patches.wrap(swift_module("template").Template, "_preprocess_inputs", _pair_audios)
    patches.wrap(swift_module("qwen_templates").Qwen2_5OmniTemplate, "replace_tag", _limit_audio)
    model_fixes.install_omni(patches)
    omni_v3.install(patches, functools.partial(_cut_video_audio, reader))


def _limits_of(template: object, inputs: Any) -> tuple[float | None, ...]:
    # Other templates with audio have no such limits.
    is_omni = isinstance(template, swift_module("qwen_templates").Qwen2_5OmniTemplate)
    options = getattr(inputs, "chat_template_kwargs", {}) if is_omni else {}  # from version 4
    return options.get("video_start"), options.get("video_end")


def _pair_audios(original: Original, template: object, /, inputs: Any) -> object:
    if inputs.audios and inputs.videos:
        inputs.audios = audio_spans.paired(inputs.audios, inputs.videos, *_limits_of(template, inputs))
    return original(template, inputs)


def _limit_audio(original: Original, template: object, /, media_type: str, index: int, inputs: Any) -> object:
    is_file = media_type == "video" and isinstance(inputs.videos[index], str)
    token = _video.set((inputs.videos[index], *_limits_of(template, inputs)) if is_file else ())
    try:
        return original(template, media_type, index, inputs)
    finally:
        _video.reset(token)


def _cut_audio(reader: Reader, original: Original, /, audio: object, *args: object, **kwargs: object) -> object:
    if video := _video.get():
        audio = audio_spans.whole_track(reader, audio_spans.of_video(*video))
    return original(audio_spans.or_itself(reader, audio), *args, **kwargs)


def _cut_video_audio(reader: Reader, original: Original, /, *args: object, **kwargs: object) -> object:
    return _cut_audio(reader, original, *args, **kwargs) if _video.get() else original(*args, **kwargs)


def _refuse_a_span(original: Original, /, path: object) -> object:
    """Refuse a URL with a span, which a download would silently ignore. Our reader never passes one here."""
    if isinstance(path, str) and fragments.is_web(path) and fragments.split(path)[1]:
        name = display_name(path)
        cause = "this template reads the file with a loader of its own, which would take all of it (cut it first)"
        raise VideoError(f"Cannot read video {name!r}: {cause}", name)
    return original(path)

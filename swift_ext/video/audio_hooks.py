"""Keeps ms-swift's audio in step with its video: cuts it to the row's span, and gives Qwen Omni the true times."""

from contextvars import ContextVar
from types import ModuleType
from typing import Any

from swift_ext.modules import swift_module
from trainfeed.errors import VideoError
from trainfeed.reading import audio_spans, qwen_utils
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches, holding
from trainfeed.video.sources import fragments

# While an Omni template reads a video: its name, `video_start` and `video_end`.
_video: ContextVar[tuple[Any, ...]] = ContextVar("video", default=())


def _limits_of(template: object, inputs: Any) -> tuple[float | None, ...]:
    # Other templates with audio have no such limits.
    is_omni = isinstance(template, swift_module("qwen_templates").Qwen2_5OmniTemplate)
    options = getattr(inputs, "chat_template_kwargs", {}) if is_omni else {}  # from version 4
    return options.get("video_start"), options.get("video_end")


def pair_audios(original: Original, template: object, /, inputs: Any) -> object:
    """Give each of a row's audios the span of its video."""
    if inputs.audios and inputs.videos:
        inputs.audios = audio_spans.paired(inputs.audios, inputs.videos, *_limits_of(template, inputs))
    return original(template, inputs)


def limit_audio(original: Original, template: object, /, media_type: str, index: int, inputs: Any) -> object:
    """Remember the video that an Omni template is reading, so that `cut_audio` can use its span."""
    is_file = media_type == "video" and isinstance(inputs.videos[index], str)
    with holding(_video, (inputs.videos[index], *_limits_of(template, inputs)) if is_file else ()):
        return original(template, media_type, index, inputs)


def cut_audio(reader: Reader, original: Original, /, audio: object, *args: object, **kwargs: object) -> object:
    """Load audio, cut to its span."""
    if video := _video.get():
        audio = audio_spans.whole_track(reader, audio_spans.of_video(*video))
    return original(audio_spans.or_itself(reader, audio), *args, **kwargs)


def cut_video_audio(reader: Reader, original: Original, /, *args: object, **kwargs: object) -> object:
    """Cut what librosa loads, but only while an Omni template reads a video."""
    return cut_audio(reader, original, *args, **kwargs) if _video.get() else original(*args, **kwargs)


def refuse_a_span(original: Original, /, path: object) -> object:
    """Refuse a URL with a span, which a download would silently ignore. Our reader never passes one here."""
    if isinstance(path, str) and fragments.is_web(path) and fragments.split(path)[1]:
        cause = "this template reads the file with a loader of its own, which would take all of it (cut it first)"
        raise VideoError.unreadable(display_name(path), cause)
    return original(path)


def patch_omni_processor(patches: Patches, name: str, module: ModuleType) -> None:
    """Give an Omni processor the true frame rate and all of a long audio in ms-swift 3, as version 4 does."""
    patches.wrap(getattr(module, name), "__call__", _set_true_rate)
    if name.startswith("Qwen3"):  # it takes audio of any length
        patches.register(getattr(module, f"{name}Kwargs")._defaults["audio_kwargs"], "truncation", False)


def _set_true_rate(original: Original, processor: Any, /, *args: object, **kwargs: Any) -> object:
    """Set the time per grid from the real sampling rate, which the template does not give to the processor."""
    result = original(processor, *args, **kwargs)
    if kwargs.get("videos") and "fps" not in kwargs:
        of_lists = packages.module("qwen_omni_utils.v2_5.vision_process").FPS
        rates = [getattr(video, qwen_utils.SAMPLE_FPS, of_lists) for video in kwargs["videos"]]
        # A list, since the template would cast a tensor to bfloat16.
        result["video_second_per_grid"] = [processor.video_processor.temporal_patch_size / fps for fps in rates]
    return result

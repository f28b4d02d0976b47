"""Supports segments and frame folders in LLaMA-Factory: their audio, their frame rate, and no false warnings."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from llamafactory_ext.families import omni as qwen3_omni
from llamafactory_ext.video import av_facade
from trainfeed.reading import audio_spans
from trainfeed.reading.hooks import model_fixes
from trainfeed.reading.reader import Reader
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.formats.frame_folder import DEFAULT_FPS

_COUNTS_TOKENS = "_get_qwen_video_stream_metadata"  # from version 0.9.5


def install(patches: Patches, reader: Reader) -> None:
    """Patch the plugins' audio and frame rates, and apply the fixes for Qwen Omni."""
    plugins = packages.module("llamafactory.data.mm_plugin")
    patches.wrap(plugins.MMPluginMixin, "_regularize_audios", functools.partial(_cut_audios, reader))
    patches.wrap(plugins.MMPluginMixin, "_validate_messages", _pair_audios)
    patches.wrap(plugins.Qwen2OmniPlugin, "process_messages", functools.partial(_pair_tracks, reader))
    model_fixes.install_omni(patches)
    qwen3_omni.install(patches)
    for kind in [kind for kind in vars(plugins).values() if isinstance(kind, type)]:
        if "_regularize_videos" in vars(kind):
            patches.wrap(kind, "_regularize_videos", _read_at_its_rate)
        if _COUNTS_TOKENS in vars(kind):
            patches.wrap(kind, _COUNTS_TOKENS, _count_at_its_rate)
    logger = logging.getLogger("llamafactory.data.converter")
    patches.replace(logger, "filters", [*logger.filters, _is_not_about_media_dir])


def _is_not_about_media_dir(record: logging.LogRecord) -> bool:
    """Filter out the warning about each name that is not a plain file. The ledger names the really missing ones."""
    return "does not exist in `media_dir`" not in str(record.msg)


def _cut_audios(
    reader: Reader, original: Original, plugin: object, /, audios: Sequence[object], *args: object, **kwargs: object
) -> object:
    return original(plugin, [audio_spans.or_itself(reader, audio) for audio in audios], *args, **kwargs)


def _pair_audios(original: Original, plugin: object, /, *row: Any) -> None:
    """Give each audio its video's span. Every plugin calls this before it reads a row.

    The row's own list is changed, so the collator gets the same names.
    """
    original(plugin, *row)
    _, _, videos, audios = row
    if audios:
        audios[:] = audio_spans.paired(audios, videos)


def _pair_tracks(reader: Reader, original: Original, plugin: object, /, *row: Any) -> object:
    """With `use_audio_in_video`, treat each audio as the track of the video at the same index, whatever its name."""
    _, _, videos, audios, processor = row
    if getattr(processor, "use_audio_in_video", False) and len(videos) == len(audios):
        for at, (video, audio) in enumerate(zip(videos, audios, strict=True)):
            if isinstance(video, str) and isinstance(audio, str):
                audios[at] = audio_spans.of_track(reader, audio, video, processor.video_fps)
    return original(plugin, *row)


def _read_at_its_rate(original: Original, plugin: object, /, videos: object, **kwargs: float) -> object:
    with av_facade.assuming(kwargs.get("video_fps", DEFAULT_FPS)):
        return original(plugin, videos, **kwargs)


def _count_at_its_rate(
    original: Original, plugin: object, /, video: object, video_fps: float, *args: object, **kwargs: object
) -> object:
    with av_facade.assuming(video_fps):
        return original(plugin, video, video_fps, *args, **kwargs)

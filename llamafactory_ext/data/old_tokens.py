"""Finds the rows that releases 0.1.0 and 0.2.0 tokenized wrongly, in a `tokenized_path` that one of them stored."""

import contextlib
from typing import TYPE_CHECKING

from trainfeed.errors import VideoError
from trainfeed.reading import audio_spans, recording
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.reader import Reader, display_name
from trainfeed.video.formats.frame_folder import DEFAULT_FPS
from trainfeed.video.track import Track

if TYPE_CHECKING:
    from datasets import Dataset

_MPEG_TS = (".ts", ".m2ts", ".mts")
_TOLERANCE_S = 0.5


def why_wrong(dataset: "Dataset", processor: object, reader: Reader) -> str | None:
    """Return what is wrong with the stored tokens, or None if they are still right."""
    streams: set[str] = set()
    for row in dataset.select_columns(["videos", "audios"]):
        videos, audios = row["videos"] or [], row["audios"] or []
        in_video = list(zip(audios, videos, strict=False)) if getattr(processor, "use_audio_in_video", False) else []
        if in_video and "Qwen3" in type(processor).__name__:
            return "it has Qwen3-Omni's video and audio tokens in the wrong order"
        if audio_spans.paired(audios, videos) != audios or any(_is_out_of_step(*pair, reader) for pair in in_video):
            return "it has sound that does not cover the same span as its video"
        streams.update(video for video in videos if isinstance(video, str) and video.lower().endswith(_MPEG_TS))
    joined = next((name for name in sorted(streams) if _is_joined(name, reader)), None)
    return joined and f"it has wrong times for {display_name(joined)!r}, whose clock jumps"


def _is_out_of_step(audio: str, video: str, reader: Reader) -> bool:
    with contextlib.suppress(VideoError, MediaError), recording.record("count"):
        return audio_spans.of_track(reader, audio, video, DEFAULT_FPS) != audio
    return False  # the run itself reports a file that cannot be read


def _is_joined(name: str, reader: Reader) -> bool:
    """Return whether the file's first and last times disagree with the length of its frames."""
    with contextlib.suppress(VideoError), recording.record("count"), reader.open(name, "first") as video:
        with contextlib.closing(Track(video.source, "first")) as track:
            seconds = (track.stream.duration or 0) * track.stream.time_base
        return bool(abs(seconds - video.index.duration) > _TOLERANCE_S)
    return False

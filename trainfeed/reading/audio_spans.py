"""Cuts a video's audio to the time span that the model sees, so that it does not hear the whole file."""

import base64
import io
import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from trainfeed.errors import VideoError
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime.patching import Original
from trainfeed.video.audio import cut_sound, measure_sound
from trainfeed.video.sources import fragments
from trainfeed.video.sources.source import Source, point_at_file

T = TypeVar("T")
Element = dict[str, object]  # one item of a message's content, as qwen-omni-utils takes it
Message = dict[str, object]
_IN_SYNC_S = 0.1  # an encoder's own delay is less than this


def or_itself(reader: Reader, media: T) -> T | io.BytesIO:
    """Return a WAV file of the time span in the name `media`. With none, return `media` for the framework to read."""
    if not isinstance(media, str) or not fragments.split(media)[1]:
        return media
    return _read(reader, media, lambda source, span: span and cut_sound(source, span)) or media


def whole_track(reader: Reader, video: str) -> str:
    """Return a name for a video's audio. It gets a span if the framework's loader would read the audio wrongly."""

    def suits_loaders(source: Source, span: fragments.Span | None) -> bool:
        # They take only files, and assume that the sound begins with the first frame.
        return bool(span) or (isinstance(source.data, str) and abs(measure_sound(source)[1]) <= _IN_SYNC_S)

    return video if _read(reader, video, suits_loaders) else f"{video}#t=0,"


def of_track(reader: Reader, audio: str, video: str, default_fps: float) -> str:
    """Return a name for the part of `audio` that goes with `video`, given that it is the sound of that video."""
    if fragments.split(audio)[1] or not fragments.split(video)[1]:
        return whole_track(reader, video) if audio == video else audio
    with reader.open(video, "first", default_fps) as opened:
        span, segment = opened.fragment.span, opened.segment
    seconds = _read(reader, audio, lambda source, _: measure_sound(source)[0])
    is_uncut = abs(seconds - segment.whole.duration) < abs(seconds - segment.index.duration)
    return of_video(audio, float(span.start), float(span.end or 0) or None) if span and is_uncut else audio


def _read(reader: Reader, media: str, work: Callable[[Source, fragments.Span | None], T]) -> T:
    """Call `work` with the file and the span that `media` names, within the timeout and with retries."""
    name = display_name(media)
    source = Source(b"", reader.settings.timeout, name)

    def one_try() -> T:
        nonlocal source
        own = source = source.renewed()
        return own.within_deadline(lambda: work(own, _find(own, media, reader)), lambda: None, lambda: None)

    try:
        return reader.retries.run(
            name,
            one_try,
            place=lambda: source.data,
            deadline=source.deadline,
            extend=lambda seconds: source.extend(seconds),  # each try has a new source
        )
    except VideoError as error:
        raise MediaError(f"Cannot read audio {name!r}: {error.cause}", "audio", name, error.fault) from error


def of_video(video: str, start: float | None = None, end: float | None = None) -> str:
    """Return a name for the sound between `start` and `end`, which count from the first frame of `video`."""
    if start is None and end is None:
        return video
    file, text = fragments.split(video)
    span = fragments.parse(text).span or fragments.Span(Fraction(0), None)
    ends = [f"{time:.6f}" for time in sorted(float(time) for time in (span.end, end and span.start + end) if time)]
    return f"{file}#t={float(span.start + max(start or 0, 0)):.6f},{ends[0] if ends else ''}"


def paired(audios: Sequence[T], videos: Sequence[object], *limits: float | None) -> list[T | str]:
    """Return `audios`, where each that names the file of a video is limited to what the model sees of that video."""
    waiting, result = [video for video in videos if isinstance(video, str)], list[T | str](audios)
    for at, audio in enumerate(audios):
        file = fragments.split(audio)[0] if isinstance(audio, str) else None
        if video := next((video for video in waiting if fragments.split(video)[0] == file), None):
            waiting.remove(video)
            result[at] = of_video(video, *limits) if audio in (file, video) else audio
    return result


def _find(source: Source, name: str, reader: Reader) -> fragments.Span | None:
    """Point `source` at the file that `name` stands for, and return the span in that name."""
    text = point_at_file(source, name, reader.locate or str)
    with source.as_bad_request():
        fragment = fragments.parse(text)
    if fragment.fps or (isinstance(source.data, str) and os.path.isdir(source.data)):
        raise source.error("a folder of frames has no sound")
    return fragment.span


def process_audio_info(
    reader: Reader,
    original: Original,
    /,
    conversations: Sequence[Message] | Sequence[Sequence[Message]],
    use_audio_in_video: bool,
) -> object:
    """Wrap `process_audio_info` of qwen-omni-utils, which a user's own collator calls, so that it reads spans."""
    kinds = ("audio", "video") if use_audio_in_video else ("audio",)

    def with_cuts(item: object) -> object:
        if isinstance(item, list | tuple):
            return [with_cuts(each) for each in item]
        if isinstance(item, dict) and "content" in item:
            return {**item, "content": with_cuts(item["content"])}
        if isinstance(item, dict) and item.get("type") in kinds:
            return _as_audio(reader, item)
        return item

    return original(with_cuts(conversations), use_audio_in_video)


def _as_audio(reader: Reader, element: Element) -> Element:
    kind = element["type"]
    media = element.get(f"{kind}", element.get(f"{kind}_url"))
    sound = or_itself(reader, media)
    if sound is media or not isinstance(sound, io.BytesIO):
        return element
    limits = {f"audio_{edge}": element[f"{kind}_{edge}"] for edge in ("start", "end") if f"{kind}_{edge}" in element}
    return {"type": "audio", "audio": f"data:audio/wav;base64,{base64.b64encode(sound.read()).decode()}", **limits}

"""Where a model also hears a video, it must hear the span that it sees, and not the whole file."""

import base64
import io
import os
from collections.abc import Sequence
from typing import TypeVar

from trainfeed.errors import VideoError
from trainfeed.reading.other_media import MediaError
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime.patching import Original
from trainfeed.video import fragments
from trainfeed.video.naming import point_at_file
from trainfeed.video.sound import cut_sound
from trainfeed.video.source import Source

T = TypeVar("T")
Element = dict[str, object]  # of a message's content, as qwen-omni-utils takes it
Message = dict[str, object]


def or_itself(reader: Reader, media: T) -> T | io.BytesIO:
    """A WAV file of the span that `media` names, or else `media`, which is then the framework's to read."""
    if not isinstance(media, str) or not fragments.split(media)[1]:
        return media
    name = display_name(media)
    source = Source(b"", reader.settings.timeout, name)

    def one_try() -> io.BytesIO | None:
        nonlocal source
        own = source = source.renewed()
        return own.within_deadline(lambda: _cut(own, media, reader), lambda: None, lambda: None)

    try:
        return reader.retries.run(name, one_try, place=lambda: source.data, deadline=source.deadline) or media
    except VideoError as error:
        text = str(error).replace("Cannot read video", "Cannot read audio", 1)
        raise MediaError(text, "audio", name, error.fault) from error


def _cut(source: Source, name: str, reader: Reader) -> io.BytesIO | None:
    text = point_at_file(source, name, reader.locate)
    if not text:
        return None
    try:
        fragment = fragments.parse(text)
    except ValueError as error:
        raise source.error(str(error)) from None
    if fragment.span is None or fragment.fps or (isinstance(source.data, str) and os.path.isdir(source.data)):
        raise source.error("a folder of frames has no sound")
    return cut_sound(source, fragment.span)


def process_audio_info(
    reader: Reader,
    original: Original,
    /,
    conversations: Sequence[Message] | Sequence[Sequence[Message]],
    use_audio_in_video: bool,
) -> object:
    """Wraps that of qwen-omni-utils, which a user's own collator calls."""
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

"""Reads images, frames and audio for LLaMA-Factory's plugins: with retries, from archives, and cut to their spans."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

from PIL import Image

from llamafactory_ext.video import av_facade
from trainfeed.reading import audio_spans, media_files, recording
from trainfeed.reading.reader import Reader
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import video_names
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import TagCount, TagError
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original
from trainfeed.video.formats.frame_folder import DEFAULT_FPS
from trainfeed.video.sources import places

Media = Sequence[object]
Regularized = dict[str, list[object]]
# A column of packs: for each row in a pack, in order, its numbers of [tokens, images, videos, audios].
PACK = "trainfeed_pack"


def find_media(session: ReadingSession, original: Original, converter: object, /, medias: Any) -> object:
    """Look for a row's files in `media_dir`, without a warning for each name that is not a plain file.

    With our reader, the ledger names the missing ones. Without it, only a URL is silent, since it may hold a secret.
    """
    given = medias if isinstance(medias, list) else [medias]
    names = (name for item in given for name in (item if isinstance(item, list) else [item]) if isinstance(name, str))
    if medias is None or not (session.reader or any(map(places.is_url_or_reference, names))):
        return original(converter, medias)
    with patching.replaced(logging.getLogger("llamafactory.data.converter"), "disabled", True):
        return original(converter, medias)


def with_frame_lists(fields: Row) -> Row:
    """Return the fields, with each list of frames that was stored as text turned back into a list."""
    if not fields.get("videos"):
        return fields
    return {**fields, "videos": [video_names.restore_frames(video) for video in fields["videos"]]}


def collate(session: ReadingSession, original: Original, collator: object, /, features: list[Row]) -> object:
    """Collate without our column and with lists of frames restored. Notice if another reader opens a video."""
    for feature in features:  # in place, as the collator itself works
        feature.pop(PACK, None)
        feature.update(with_frame_lists(feature))
    with session.checking_reader([video for feature in features for video in feature.get("videos") or ()]):
        batch = original(collator, features)
    recording.current().cuts.clear()  # each was reported when its row was tokenized
    return batch


def read_images(session: ReadingSession, original: Original, plugin: object, /, images: Media, **kwargs: Any) -> Any:
    """Read images with retries, also from archives, and name the one that fails."""

    def decoded(image: object) -> Image.Image:
        [result] = original(plugin, [session.archived.image_or_itself(image)], **kwargs)["images"]
        result.load()  # PIL would put it off until the processor, which knows no names
        return result

    if all(isinstance(image, Image.Image) for image in images):  # a video's frames
        return original(plugin, images, **kwargs)
    return {
        "images": [media_files.read(session.retries, "image", one, functools.partial(decoded, one)) for one in images]
    }


def read_audios(session: ReadingSession, original: Original, plugin: Any, /, audios: Any, *args: Any, **kw: Any) -> Any:
    """Read audio cut to its span, with retries, also from archives, and name the file that fails."""

    def decoded(audio: object) -> Regularized:
        audio = session.archived.file_or_itself(audio)
        if isinstance(audio, str) and "://" not in audio:
            os.stat(audio)  # torchaudio's error does not tell a missing file from a bad one
        return original(plugin, [audio], *args, **kw)

    if reader := session.reader:
        audios = [audio_spans.or_itself(reader, audio) for audio in audios]
    joined: Regularized = original(plugin, [], *args, **kw)
    for audio in audios:
        read = media_files.read(session.retries, "audio", audio, functools.partial(decoded, audio))
        for name, values in read.items():
            joined[name] += values
    return joined


def read_videos(session: ReadingSession, original: Original, plugin: object, /, videos: Media, **kwargs: Any) -> Any:
    """Find each frame of a list and name a missing one. Give frame folders the run's `video_fps`."""

    def path_or_image(frame: str) -> str | Image.Image:
        found = session.archived.image_or_itself(frame)
        if isinstance(found, str):
            os.stat(found)
        return found

    def find(frame: object) -> object:
        if not isinstance(frame, str):
            return frame
        return media_files.read(session.retries, "frame", frame, functools.partial(path_or_image, frame))

    videos = [list(map(find, video)) if isinstance(video, list) else video for video in videos]
    with av_facade.assuming(kwargs.get("video_fps", DEFAULT_FPS)):
        return original(plugin, videos, **kwargs)


def count_tags(original: Original, plugin: Any, /, messages: Any, images: Any, videos: Any, audios: Any) -> None:
    """Check a row's tags against its media, and say which of them do not match."""
    try:
        original(plugin, messages, images, videos, audios)
    except ValueError as error:
        plugins = packages.module("llamafactory.data.mm_plugin")
        counts = []
        for kind, media in {"image": images, "video": videos, "audio": audios}.items():
            tag = getattr(plugins, f"{kind.upper()}_PLACEHOLDER")
            counts.append(TagCount(kind, tag, sum(message["content"].count(tag) for message in messages), len(media)))
        if any(each.tags != each.files for each in counts):
            raise TagError.of(counts) from error
        raise


def pair_audios(original: Original, plugin: object, /, *row: Any) -> None:
    """Give each audio its video's span. Every plugin calls this before it reads a row.

    The row's own list is changed, so the collator gets the same names.
    """
    original(plugin, *row)
    _, _, videos, audios = row
    if audios:
        audios[:] = audio_spans.paired(audios, videos)


def pair_tracks(reader: Reader, original: Original, plugin: object, /, *row: Any) -> object:
    """With `use_audio_in_video`, treat each audio as the track of the video at the same index, whatever its name."""
    _, _, videos, audios, processor = row
    if getattr(processor, "use_audio_in_video", False) and len(videos) == len(audios):
        for at, (video, audio) in enumerate(zip(videos, audios, strict=True)):
            if isinstance(video, str) and isinstance(audio, str):
                audios[at] = audio_spans.of_track(reader, audio, video, processor.video_fps)
    return original(plugin, *row)


def count_at_its_rate(original: Original, plugin: Any, /, video: Any, video_fps: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a video's tokens. A frame folder gets the run's `video_fps`."""
    with av_facade.assuming(video_fps):
        return original(plugin, video, video_fps, *args, **kwargs)

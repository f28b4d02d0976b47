"""Makes LLaMA-Factory's plugins say which image, frame, audio file or tag they failed on."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from PIL import Image

from trainfeed.reading import media_files, recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.columns import video_names
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import TagCount, TagError
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.video.sources import places

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import BasePlugin

Media = Sequence[object]
Regularized = dict[str, list[object]]
# A column of packs: for each row in a pack, in order, its numbers of [tokens, images, videos, audios].
PACK = "trainfeed_pack"


def install(session: ReadingSession) -> None:
    """Patch the plugins' media readers, their tag check and the collator."""
    plugins, patches = packages.module("llamafactory.data.mm_plugin"), session.patches
    mixin = packages.require(plugins, "MMPluginMixin")
    patches.wrap(mixin, "_regularize_images", functools.partial(_read_images, session))
    patches.wrap(mixin, "_regularize_audios", functools.partial(_read_audios, session))
    patches.wrap(mixin, "_validate_messages", _count_tags)
    for kind in list(vars(plugins).values()):
        if isinstance(kind, type) and "_regularize_videos" in vars(kind):
            patches.wrap(kind, "_regularize_videos", functools.partial(_find_frames, session))
    collator = packages.require(packages.module("llamafactory.data.collator"), "MultiModalDataCollatorForSeq2Seq")
    patches.wrap(collator, "__call__", _collate)
    converter = logging.getLogger("llamafactory.data.converter")
    patches.replace(converter, "filters", [*converter.filters, _is_about_a_path])


def _is_about_a_path(record: logging.LogRecord) -> bool:
    """Filter out the warning that a URL is not in `media_dir`. It would print the URL's signature too."""
    return not places.is_elsewhere(str(record.msg).removeprefix("Media "))


def with_frame_lists(fields: Row) -> Row:
    """Return the fields, with each list of frames that was stored as text turned back into a list."""
    if not fields.get("videos"):
        return fields
    return {**fields, "videos": [video_names.restore_frames(video) for video in fields["videos"]]}


def _collate(original: Original, collator: object, /, features: list[Row]) -> object:
    for feature in features:  # in place, as the collator itself works
        feature.pop(PACK, None)
        feature.update(with_frame_lists(feature))
    batch = original(collator, features)
    recording.current().cuts.clear()  # each was reported when its row was tokenized
    return batch


def _read_images(
    session: ReadingSession, original: Original, plugin: "BasePlugin", /, images: Media, **kwargs: object
) -> Regularized:
    def decoded(image: object) -> Image.Image:
        [result] = original(plugin, [session.archived.image_or_itself(image)], **kwargs)["images"]
        result.load()  # PIL would put it off until the processor, which knows no names
        return result

    if all(isinstance(image, Image.Image) for image in images):  # a video's frames
        return original(plugin, images, **kwargs)
    return {
        "images": [media_files.read(session.retries, "image", one, functools.partial(decoded, one)) for one in images]
    }


def _read_audios(
    session: ReadingSession, original: Original, plugin: "BasePlugin", /, audios: Media, *args: object, **kwargs: object
) -> Regularized:
    def decoded(audio: object) -> Regularized:
        audio = session.archived.file_or_itself(audio)
        if isinstance(audio, str) and "://" not in audio:
            os.stat(audio)  # torchaudio's error does not tell a missing file from a bad one
        return original(plugin, [audio], *args, **kwargs)

    joined: Regularized = original(plugin, [], *args, **kwargs)
    for audio in audios:
        for name, values in media_files.read(
            session.retries, "audio", audio, functools.partial(decoded, audio)
        ).items():
            joined[name] += values
    return joined


def _find_frames(
    session: ReadingSession, original: Original, plugin: "BasePlugin", /, videos: Media, **kwargs: object
) -> object:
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
    return original(plugin, videos, **kwargs)


def _count_tags(
    original: Original,
    plugin: "BasePlugin",
    /,
    messages: Sequence[Mapping[str, str]],
    images: Media,
    videos: Media,
    audios: Media,
) -> None:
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

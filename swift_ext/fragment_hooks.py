"""Keeps ms-swift's own loaders from taking a whole file where a row names a span of it."""

import functools

from swift_ext.homes import home
from trainfeed.errors import VideoError
from trainfeed.reading import span_sound
from trainfeed.reading.reader import Reader, display_name
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video import fragments


def install(patches: Patches, reader: Reader) -> None:
    patches.wrap_everywhere(home("vision"), "load_audio", functools.partial(_cut_sound, reader))
    patches.wrap_everywhere(home("vision"), "load_file", _refuse_a_span)


def _cut_sound(reader: Reader, original: Original, /, audio: object, *args: object, **kwargs: object) -> object:
    return original(span_sound.or_itself(reader, audio), *args, **kwargs)


def _refuse_a_span(original: Original, /, path: object) -> object:
    """A download drops the fragment without a word. What we read never comes here with one."""
    if isinstance(path, str) and fragments.is_web(path) and fragments.split(path)[1]:
        name = display_name(path)
        cause = "this template reads the file with a loader of its own, which would take all of it (cut it first)"
        raise VideoError(f"Cannot read video {name!r}: {cause}", name)
    return original(path)

"""Texts that are not paths: URLs, and references to bytes. What they name, and how messages may give them."""

import math

from trainfeed.video.sources import arrow_refs, urls
from trainfeed.video.sources.object_stores import remote_at
from trainfeed.video.sources.stored import Stored


def is_elsewhere(text: str) -> bool:
    """Whether it is sought neither under a media folder nor in an archive."""
    return arrow_refs.is_reference(text) or urls.scheme_of(text[:64].lstrip()) not in (None, "file")


def stored_at(text: str, deadline: float = math.inf) -> Stored | None:
    """None for a path, and for a URL that only FFmpeg can fetch."""
    return arrow_refs.resolved(text) if arrow_refs.is_reference(text) else remote_at(text, deadline)


def shown(text: str) -> str:
    """A name with no secret and no bytes in it."""
    return arrow_refs.shown(text) if arrow_refs.is_reference(text) else urls.shown(text)


def scrubbed(message: str) -> str:
    """Someone else's text, which may quote such names."""
    return urls.without_secrets(arrow_refs.without_bytes(message))

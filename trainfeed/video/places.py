"""Texts that are not paths: URLs, and references to bytes. What they name, and how messages may give them."""

import math

from trainfeed.video import addresses, references
from trainfeed.video.stored import Stored
from trainfeed.video.stores import remote_at


def is_elsewhere(text: str) -> bool:
    """Whether it is sought neither under a media folder nor in an archive."""
    return references.is_reference(text) or addresses.scheme_of(text[:64].lstrip()) not in (None, "file")


def stored_at(text: str, deadline: float = math.inf) -> Stored | None:
    """None for a path, and for a URL that only FFmpeg can fetch."""
    return references.resolved(text) if references.is_reference(text) else remote_at(text, deadline)


def shown(text: str) -> str:
    """A name with no secret and no bytes in it."""
    return references.shown(text) if references.is_reference(text) else addresses.shown(text)


def scrubbed(message: str) -> str:
    """Someone else's text, which may quote such names."""
    return addresses.without_secrets(references.without_bytes(message))

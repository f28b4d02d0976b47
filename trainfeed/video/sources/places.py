"""Resolves names that are not paths (URLs and references to bytes), and makes them safe to show in messages."""

import math

from trainfeed.video.sources import arrow_refs, urls
from trainfeed.video.sources.object_stores import remote_at
from trainfeed.video.sources.stored import Stored


def is_url_or_reference(text: str) -> bool:
    """Return whether this is a URL or a reference, which is not looked for under a media folder or in an archive."""
    return arrow_refs.is_reference(text) or urls.scheme_of(text[:64].lstrip()) not in (None, "file")


def stored_at(text: str, deadline: float = math.inf) -> Stored | None:
    """Return the file that `text` names, or None for a path and for a URL that only FFmpeg can fetch."""
    return arrow_refs.resolved(text) if arrow_refs.is_reference(text) else remote_at(text, deadline)


def shown(text: str) -> str:
    """Return the name without secrets or embedded bytes."""
    return arrow_refs.shown(text) if arrow_refs.is_reference(text) else urls.shown(text)


def without_secrets(message: str) -> str:
    """Remove secrets and embedded bytes from any text that may quote such names, such as another library's error."""
    return urls.without_secrets(arrow_refs.without_bytes(message))

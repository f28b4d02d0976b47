"""Formats users' text and picture sizes for the page."""

import re

from trainfeed.runtime.console import plain
from trainfeed.video.convert import Size
from trainfeed.video.sources import places

_URL = re.compile(r"://\S+")
_MAX_QUOTED = 700


def without_secrets(text: str) -> str:
    """Hide passwords and queries in URLs. Other text stays, because a prompt has question marks of its own."""
    return _URL.sub(lambda url: places.scrubbed(url[0]), text)


def visible(text: str) -> str:
    """Escape every character that does not print, except line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda part: plain(part[0]), text)


def quoted(text: str) -> str:
    """Return a name, a message or a turn in a form that is safe to show. A long one loses its middle."""
    text, half = visible(without_secrets(text)), _MAX_QUOTED // 2
    if len(text) <= _MAX_QUOTED:
        return text
    return f"{text[:half]} [{len(text) - _MAX_QUOTED:,} characters left out] {text[-half:]}"


def size_of(size: Size) -> str:
    """Return a size as "width x height"."""
    return f"{size[1]} x {size[0]}"

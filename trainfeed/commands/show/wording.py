"""Users' text as the page may quote it, and the words for a size."""

import re

from trainfeed.runtime.console import plain
from trainfeed.video.convert import Size
from trainfeed.video.sources import places

_URL = re.compile(r"://\S+")
_MAX_QUOTED = 700


def without_secrets(text: str) -> str:
    """Only within URLs, since a prompt's own question marks must stay."""
    return _URL.sub(lambda url: places.scrubbed(url[0]), text)


def visible(text: str) -> str:
    """Line breaks and tabs stay. Any other character that does not print is spelled out."""
    return re.sub(r"[^\n\t]+", lambda part: plain(part[0]), text)


def quoted(text: str) -> str:
    """A name, a message or a turn. A long one loses its middle."""
    text, half = visible(without_secrets(text)), _MAX_QUOTED // 2
    if len(text) <= _MAX_QUOTED:
        return text
    return f"{text[:half]} [{len(text) - _MAX_QUOTED:,} characters left out] {text[-half:]}"


def size_of(size: Size) -> str:
    return f"{size[1]} x {size[0]}"

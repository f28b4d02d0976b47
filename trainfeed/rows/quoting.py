"""A row as a message may quote it."""

from collections.abc import Mapping

from trainfeed.video import places

_MAX_TEXT = 200


def start_of(row: Mapping[str, object]) -> str:
    """As it prints, but with no bytes of media and no secret of a URL."""
    return places.scrubbed(str(_without_bytes(row)))[:_MAX_TEXT]


def _without_bytes(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _without_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_bytes(each) for each in value[:_MAX_TEXT]]
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else value

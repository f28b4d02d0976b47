"""Adds retries and clear errors to the framework's own reading of images, frames and audio."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from trainfeed.errors import Fault, TrainfeedError
from trainfeed.reading.reader import display_name
from trainfeed.reading.retries import Retries
from trainfeed.video.sources import places
from trainfeed.video.sources.read_errors import fault_of

T = TypeVar("T")
Kind = Literal["image", "frame", "audio"]

# These point to a problem in the code or its settings, not in the file.
_PROGRAMMING_ERRORS = (ImportError, NameError, AttributeError, TypeError)


class MediaError(TrainfeedError, RuntimeError):
    """Raised when an image, a frame or an audio file cannot be read. `source` is None for bytes stored in the row."""

    def __init__(self, message: str, kind: Kind = "image", source: str | None = None, fault: Fault = "file") -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.source = source
        self.fault: Fault = fault


def path_of(media: object) -> str | None:
    """Return the path in a row's media value, or None. In a `datasets` mapping, bytes take priority over the path."""
    if isinstance(media, Mapping) and not media.get("bytes"):
        media = media.get("path")
    return media if isinstance(media, str) else None


def read(retries: Retries, kind: Kind, media: object, work: Callable[[], T], place: str | None = None) -> T:
    """Call `work` to read `media`, a value in a row, with retries. `place` is its path, if that is not its name."""
    path = path_of(media)
    name = None if path is None else display_name(path)
    try:
        if name is None:
            return work()
        return retries.run(name, work, place=lambda: place or name)
    except _PROGRAMMING_ERRORS:
        raise
    except Exception as raised:
        # Where `work` has named the file already, this caller knows better what kind it is.
        error = raised.__cause__ if isinstance(raised, MediaError) and raised.__cause__ else raised
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if type(error).__name__ == "UnidentifiedImageError":  # its text holds an address in memory
            cause = "it is not an image in any known format"
        what = f"the {kind} stored in the row" if name is None else f"{kind} {name!r}"
        failure = MediaError(f"Cannot read {what}: {places.scrubbed(cause)}", kind, name, fault_of(error))
        raise failure from (error if places.scrubbed(str(error)) == str(error) else None)  # it may quote a secret

"""Images, frames and audio. The framework reads them; this waits out its faults and names the file."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from trainfeed.errors import Fault, TrainfeedError
from trainfeed.reading.reader import display_name
from trainfeed.reading.retries import Retries
from trainfeed.video.sources import places
from trainfeed.video.sources.read_errors import fault_of

T = TypeVar("T")
Kind = Literal["image", "frame", "audio"]

# These speak of the code or its settings, not of the file.
_NOT_THE_FILES = (ImportError, NameError, AttributeError, TypeError)


class MediaError(TrainfeedError, RuntimeError):
    """An image, a frame of a frame list or an audio file cannot be read. `source` is None for bytes in the row."""

    def __init__(self, message: str, kind: Kind = "image", source: str | None = None, fault: Fault = "file") -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.source = source
        self.fault: Fault = fault


def path_of(media: object) -> str | None:
    """`datasets` keeps a file as a mapping, whose bytes win over its path."""
    if isinstance(media, Mapping) and not media.get("bytes"):
        media = media.get("path")
    return media if isinstance(media, str) else None


def read(retries: Retries, kind: Kind, media: object, work: Callable[[], T], place: str | None = None) -> T:
    """What `work` reads of `media`, a value in a row. `place` is where it is sought, if not under its own name."""
    path = path_of(media)
    name = None if path is None else display_name(path)
    try:
        if name is None:
            return work()
        return retries.run(name, work, place=lambda: place or name)
    except _NOT_THE_FILES:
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

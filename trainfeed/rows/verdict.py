"""What an error means for the row that raised it. `check`, `prepare` and the run all ask here."""

from trainfeed.errors import VideoError
from trainfeed.reading.stamps import BadFileError
from trainfeed.rows.notes import CUTS_MEDIA, INVALID, UNREADABLE, Action, Note

_MAX_TEXT = 500


class CutsMediaError(ValueError):
    """What is left of the row has fewer tokens than its media need."""


def is_a_bad_row(error: BaseException) -> bool:
    """Whether the error is the row's own, and so costs only that row."""
    return isinstance(error, VideoError | CutsMediaError)


def judge(row: int | None, action: Action, error: BaseException) -> Note:
    if isinstance(error, VideoError):
        stamp = error.stamp if isinstance(error, BadFileError) else None
        return Note(row, action, UNREADABLE, str(error), error.source, bad=True, fault=error.fault, stamp=stamp)
    if isinstance(error, CutsMediaError):
        return Note(row, action, CUTS_MEDIA, str(error), bad=True)
    return Note(row, action, INVALID, f"{type(error).__name__}: {error}"[:_MAX_TEXT], bad=True)

"""What happened to a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainfeed.console import count
from trainfeed.errors import VideoError
from trainfeed.journal import Journal

Action = Literal["dropped", "skipped", "cut", "repeated", "damaged"]
_MAX_TEXT, _MAX_EXCERPT = 500, 200

UNREADABLE = "unreadable video"
OVER_LENGTH = "over the length limit"
CUTS_MEDIA = "the length limit cuts through its media"
INVALID = "invalid"


class CutsMediaError(ValueError):
    """What is left of the row has fewer tokens than its media need."""


@dataclass(frozen=True)
class Note:
    row: int | None  # an id from `provenance`; a stream's rows have none
    action: Action
    reason: str  # one of a few, to count by
    detail: str = ""
    video: str | None = None
    bad: bool = False  # counts toward max_bad_rows
    excerpt: str | None = None  # stands in for the id

    @classmethod
    def of_error(cls, row: int | None, action: Action, error: BaseException) -> "Note":
        if isinstance(error, VideoError):
            return cls(row, action, UNREADABLE, str(error), error.source, bad=True)
        if isinstance(error, CutsMediaError):
            return cls(row, action, CUTS_MEDIA, str(error), bad=True)
        return cls(row, action, INVALID, f"{type(error).__name__}: {error}"[:_MAX_TEXT], bad=True)

    @property
    def why(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


def excerpt_of(row: Mapping[str, Any]) -> str:
    """Enough of a streamed row to search for it."""
    turns = next((value for name, value in row.items() if name.endswith(("messages", "_prompt"))), None)
    said = [turn.get("content") for turn in turns or () if isinstance(turn, Mapping) and turn.get("role") != "system"]
    return str(said[0] if said else row)[:_MAX_EXCERPT]


def from_journal(row: int | None, journal: Journal) -> list[Note]:
    """Take the cuts and the damage recorded since the last call."""
    notes = [Note(row, "cut", OVER_LENGTH, cut) for cut in dict.fromkeys(journal.cuts)]
    notes += [
        Note(row, "damaged", "damaged video", f"{count(lost, 'frame')} of {video!r} cannot be decoded", video)
        for video, lost in journal.damaged.items()
    ]
    journal.cuts.clear()
    journal.damaged.clear()
    return notes

"""Defines `RowEvent`, which records what happened to a row, its reasons, and the queue for a stream's events."""

from dataclasses import dataclass, field
from typing import Literal

from trainfeed.errors import DataError, Fault
from trainfeed.reading.recording import Read, Recording
from trainfeed.reading.retries import is_unchanged
from trainfeed.runtime.console import count

# dropped: it is in no batch. skipped: a filler took its place in one. With the others, the row is trained.
Action = Literal["dropped", "skipped", "cut", "fitted", "repeated", "damaged", "flagged"]
NOT_TRAINED: tuple[Action, ...] = ("dropped", "skipped")

UNREADABLE = "unreadable video"
UNREADABLE_IMAGE = "unreadable image"  # or frame of a frame list
UNREADABLE_AUDIO = "unreadable audio"
OVER_LENGTH = "over the length limit"
CUTS_MEDIA = "the length limit cuts through its media"
CANNOT_FIT = "fit_videos cannot make it fit"
INVALID = "invalid"
NO_LABEL = "no token carries loss"
IN_A_BAD_PACK = "its pack has a bad row, and cannot be taken apart (make the tokenized_path again)"
HDR = "HDR video"
NO_RATE = "frames with no rate"
LEFT_OUT = "left out by a sample limit or by mixing datasets"
HELD_OUT = "held out for evaluation"
OVERSAMPLED = "repeated by a sample count or by mixing datasets"
ASKED_FOR = (LEFT_OUT, HELD_OUT)  # the user chose not to train these rows
MOST_WAITING = 100_000


@dataclass(frozen=True)
class RowEvent:
    """Records one thing that happened to a row, and why. The field names are stored in caches."""

    row: int | None  # an id from `RowCatalog`; a stream's rows may have none
    action: Action
    reason: str  # one of a few fixed texts, so that events can be counted by reason
    detail: str = ""
    video: str | None = None
    bad: bool = False  # counts toward max_bad_rows
    excerpt: str | None = None  # identifies a row that has no id
    fault: Fault | None = None  # why a file could not be read
    stamp: str | None = None  # identifies the file's version, if the file itself is bad
    other_media: str | None = None  # the image, frame or audio file that caused the event

    @property
    def why(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason

    @property
    def media(self) -> str | None:
        """Return the media file that caused the event."""
        return self.video or self.other_media

    def still_holds(self) -> bool:
        """Return whether the row is sure to fail again, so that a retry would only cost time."""
        if self.stamp is not None:
            return is_unchanged(self.stamp)
        return self.reason in (OVER_LENGTH, CUTS_MEDIA, CANNOT_FIT)


def take_events(row: int | None, recording: Recording) -> list[RowEvent]:
    """Return the events recorded since the last call, for a row that is still trained, and clear them."""
    events = [RowEvent(row, "cut", OVER_LENGTH, cut) for cut in dict.fromkeys(recording.cuts)]
    events += [RowEvent(row, "fitted", OVER_LENGTH, fit) for fit in recording.fits]
    for video, lost in recording.damaged.items():
        detail = f"{count(lost, 'frame')} of {video!r} cannot be decoded"
        events.append(RowEvent(row, "damaged", "damaged video", detail, video))
    for video, kind in recording.hdr.items():
        detail = f"{video!r} is {kind} and is not tone-mapped, so the model sees it paler than a player shows it"
        events.append(RowEvent(row, "flagged", HDR, detail, video))
    for folder, fps in recording.assumed_fps.items():
        detail = f"{folder!r} is taken as {fps:g} frames a second, the framework's default (add #fps=RATE to its name)"
        events.append(RowEvent(row, "flagged", NO_RATE, detail, folder))
    for taken in (recording.cuts, recording.fits, recording.damaged, recording.hdr, recording.assumed_fps):
        taken.clear()
    return events


@dataclass(eq=False)
class EventQueue:
    """Queues events in one process. That is enough, since a stream is mapped and collated in the same process."""

    events: list[RowEvent] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    is_awaited: bool = False  # a batch is being made, and these will be sent with it

    def add(self, events: list[RowEvent], reads: list[Read]) -> None:
        """Queue events and reads. Raise a DataError if too many arrive while one batch is being filled."""
        self.events += events
        self.reads += reads
        if self.is_awaited and len(self.events) > MOST_WAITING:
            raise DataError(
                f"More than {MOST_WAITING:,} rows of the stream went by without filling a batch. "
                f"The last was {self.events[-1].action}: {self.events[-1].why}. `trainfeed check CONFIG` lists them."
            )
        # A loop that is not ours never collects them.
        del self.events[:-MOST_WAITING], self.reads[:-MOST_WAITING]

    def take(self) -> tuple[list[RowEvent], list[Read]]:
        """Return all events and reads, and empty the queue."""
        taken = self.events, self.reads
        self.events, self.reads = [], []
        return taken

    def __deepcopy__(self, memo: object) -> "EventQueue":
        return self  # `datasets` copies a stream's functions

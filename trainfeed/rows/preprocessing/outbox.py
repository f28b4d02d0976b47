"""Holds the row events and reads of a stream's maps, until they are sent with the next batch's metadata."""

from dataclasses import dataclass, field

from trainfeed.errors import DataError
from trainfeed.reading.recording import Read
from trainfeed.rows.events import RowEvent

MOST_WAITING = 100_000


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

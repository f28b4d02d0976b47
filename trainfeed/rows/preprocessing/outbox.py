"""Where a stream's maps leave what they learn, until the next batch's tag takes it along."""

from dataclasses import dataclass, field

from trainfeed.errors import DataError
from trainfeed.reading.recording import Read
from trainfeed.rows.events import RowEvent

MOST_WAITING = 100_000


@dataclass(eq=False)
class EventQueue:
    """A stream is mapped and collated in the same process, so each process has its own."""

    notes: list[RowEvent] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    is_awaited: bool = False  # a batch is being made, and it will take these along

    def add(self, notes: list[RowEvent], reads: list[Read]) -> None:
        self.notes += notes
        self.reads += reads
        if self.is_awaited and len(self.notes) > MOST_WAITING:
            raise DataError(
                f"More than {MOST_WAITING:,} rows of the stream went by without filling a batch. "
                f"The last was {self.notes[-1].action}: {self.notes[-1].why}. `trainfeed check CONFIG` lists them."
            )
        # A loop that is not ours never collects them.
        del self.notes[:-MOST_WAITING], self.reads[:-MOST_WAITING]

    def take(self) -> tuple[list[RowEvent], list[Read]]:
        taken = self.notes, self.reads
        self.notes, self.reads = [], []
        return taken

    def __deepcopy__(self, memo: object) -> "EventQueue":
        return self  # `datasets` copies a stream's functions

"""Where a stream's maps leave what they learn, until the next batch's tag takes it along."""

from dataclasses import dataclass, field

from trainfeed.reading.recording import Read
from trainfeed.rows.notes import Note


@dataclass(eq=False)
class Outbox:
    """A stream is mapped and collated in the same process, so each process has its own."""

    notes: list[Note] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)

    def take(self) -> tuple[list[Note], list[Read]]:
        taken = self.notes, self.reads
        self.notes, self.reads = [], []
        return taken

    def __deepcopy__(self, memo: object) -> "Outbox":
        return self  # `datasets` copies a stream's functions

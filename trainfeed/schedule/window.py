"""One accumulation window, added up over the ranks."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from trainfeed import ranks, scratch
from trainfeed.journal import Read
from trainfeed.schedule.batches import Tag
from trainfeed.schedule.notes import Note

_SUMMED = ("samples", "repeats", "fillers", "skipped", "tokens", "padded_tokens", "build_s")


@dataclass
class Window:
    tags: list[Tag]  # this rank's
    waits: list[float]  # by rank
    totals: Counter[str]
    batch_scale: float  # restores a mean over batches, of which some carry no loss
    rank_scale: float  # the same for a mean over ranks
    notes: list[Note]
    bad: dict[int, tuple[Note, ...]]
    reads: list[Read]  # every rank's, on rank 0

    @classmethod
    def exchange(cls, tags: list[Tag], waited_s: float, copies: int, device: Any, with_reads: bool) -> "Window":
        """A collective. Under sequence or tensor parallelism, `copies` ranks in a row hold the same batches."""
        own = tags if ranks.rank() % copies == 0 else []
        mail = scratch.collect()
        notes = [note for tag in own for note in tag.notes]
        notes += dict.fromkeys(Note(**m["note"]) for m in mail if "note" in m)
        bad = [item for tag in own for item in tag.bad.items()]
        reads = [read for tag in own for read in tag.reads] + [Read(**m["read"]) for m in mail if "read" in m]
        weighty = sum(not tag.weightless for tag in own)
        sums = [sum(getattr(tag, name) for tag in own) for name in _SUMMED]
        waits, batches, weighties, noted, read, *columns = ranks.numbers(
            [waited_s, len(own), weighty, len(notes) + len(bad), len(reads) * with_reads, *sums], device
        )
        totals: Any = Counter({name: sum(column) for name, column in zip(_SUMMED, columns, strict=True)})
        shared = ranks.joined([(notes, bad)]) if any(noted) else []
        return cls(
            tags,
            waits,
            totals,
            sum(batches) / max(sum(weighties), 1),
            sum(map(bool, batches)) / max(sum(map(bool, weighties)), 1),
            [note for part, _ in shared for note in part],
            {index: why for _, part in shared for index, why in part},
            ranks.joined_on_first(reads) if any(read) else [],
        )

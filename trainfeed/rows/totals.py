"""One epoch's rows, added up, and checked against the rows that it had to hold."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trainfeed.errors import ScheduleError
from trainfeed.rows.account import Account
from trainfeed.rows.notes import LOSING, Note
from trainfeed.rows.origins import Ids
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record

_PRIME = 2**31 - 1


def checksum(rows: Sequence[int] | Ids) -> int:
    """The same for the same rows in any order. A count alone would miss one row trained in place of another."""
    if isinstance(rows, np.ndarray):
        residues = rows % _PRIME + 1
        return int((residues * residues % _PRIME * residues % _PRIME).sum()) % _PRIME
    return sum(pow(row % _PRIME + 1, 3, _PRIME) for row in rows) % _PRIME


@dataclass
class EpochTotals:
    trained: int = 0
    skipped: int = 0
    dropped: int = 0  # in this epoch alone, as by drop_last
    cut: int = 0
    damaged: int = 0
    repeats: int = 0
    fillers: int = 0
    samples: int = 0  # trained; with packing, a sample has several rows
    checksum: int = 0  # of the rows trained, skipped and dropped
    is_partial: bool = False  # which rows the epoch had done before a resume is not known
    fitted: int = 0

    def add_batches(self, rows: int, rows_checksum: int, samples: int, fillers: int) -> None:
        self.trained += rows
        self.samples += samples
        self.fillers += fillers
        self.checksum = (self.checksum + rows_checksum) % _PRIME

    def add_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note.action == "repeated":
                self.repeats += 1
            elif note.action != "flagged":
                setattr(self, note.action, getattr(self, note.action) + 1)
            if note.action in LOSING and note.row is not None:
                self.checksum = (self.checksum + checksum([note.row])) % _PRIME

    def start_with(self, done: Ids | None) -> None:
        """After a resume. `done` holds the rows that the epoch had got through, or is None if they are not known."""
        if done is None:
            self.reset()
            self.is_partial = True
        elif not self.is_partial:
            self.trained = len(done) - self.skipped - self.dropped
            self.checksum = checksum(done)

    def reset(self) -> None:
        vars(self).update(vars(EpochTotals()))

    def verify(self, epoch: int, expected: Ids) -> None:
        """At the end of a whole epoch, whose samples hold the rows `expected`."""
        seen = self.trained + self.skipped + self.dropped
        if not self.is_partial and (seen, self.checksum) != (len(expected), checksum(expected)):
            raise ScheduleError(
                f"Epoch {epoch} does not add up. It had to hold {count(len(expected), 'row')}, each once, but the "
                f"{seen:,} that were trained, skipped or dropped are not those. Do all ranks have the same data, "
                "seed and sampler?"
            )

    def summed_up(self, epoch: int, account: Account | None, is_whole: bool) -> "EpochSummary":
        """With what preprocessing did, which holds for every epoch."""
        summary = EpochSummary(
            epoch,
            is_whole and not self.is_partial,
            None,
            self.trained,
            self.skipped,
            self.dropped,
            self.cut,
            self.damaged,
            self.repeats,
            self.fillers,
            since_resume=self.is_partial,
            fitted=self.fitted,
        )
        if account is not None and summary.is_whole:
            before = EpochTotals()
            before.add_notes(note for note in account.notes if note.action in ("cut", "fitted", "damaged"))
            summary.rows_in_files = account.in_files
            summary.trained -= account.pieces + account.repeats
            summary.dropped += account.in_files - account.kept
            summary.cut += before.cut
            summary.fitted += before.fitted
            summary.damaged += before.damaged
            summary.repeated += account.repeats
        return summary

    def state_dict(self) -> Record:
        return {"epoch_totals": dataclasses.asdict(self)}

    def load_state_dict(self, state: Record) -> None:
        self.reset()
        vars(self).update(state["epoch_totals"])


@dataclass
class EpochSummary:
    """One line of epochs.jsonl. In a whole epoch of known files, trained + skipped + dropped = rows_in_files."""

    epoch: int
    is_whole: bool
    rows_in_files: int | None
    trained: int
    skipped: int
    dropped: int
    cut: int
    damaged: int
    repeated: int
    fillers: int
    since_resume: bool = False
    fitted: int = 0

    def __str__(self) -> str:
        part = ", since the resume" if self.since_resume else "" if self.is_whole else ", in part"
        whole = "" if self.rows_in_files is None else f", of {self.rows_in_files:,} in the files"
        fitted = f"{self.fitted:,} fitted, " if self.fitted else ""
        return (
            f"Epoch {self.epoch}{part}: {count(self.trained, 'row')} trained, {self.skipped:,} skipped, "
            f"{self.dropped:,} dropped{whole}; {self.cut:,} cut, {fitted}{self.damaged:,} damaged, "
            f"{self.repeated:,} repeated; {count(self.fillers, 'filler')}"
        )

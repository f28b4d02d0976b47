"""Counts the rows of a split after preprocessing and in each epoch, and checks that an epoch holds them all."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trainfeed.errors import ScheduleError
from trainfeed.rows.events import NOT_TRAINED, Action, RowEvent
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record

_REMARKS: tuple[Action, ...] = ("cut", "fitted", "damaged", "flagged")  # events that training can report again
TRAINING = "train"  # the name of the training split
_SUMMARY_COUNTS = ("trained", "skipped", "dropped", "cut", "fitted", "damaged", "fillers")
_PRIME = 2**31 - 1


@dataclass
class PreprocessingSummary:
    """Counts the rows of one split after preprocessing.

    `in_files` is `kept`, plus the rows dropped with an event or at the user's request. An epoch holds `kept + repeats +
    pieces` rows.
    """

    rows: Ids  # all rows that the split has in its files
    kept: int
    events: list[RowEvent]
    dropped_by_event: dict[str, int]  # by reason
    asked_for: dict[str, Ids]  # the rows that the user chose not to train, by reason
    repeats: int  # further copies, from oversampling
    pieces: int  # further parts of rows that were split over several samples

    @property
    def in_files(self) -> int:
        return len(self.rows)

    @property
    def dropped(self) -> dict[str, int]:
        """Return the number of dropped rows for each reason."""
        return dict(Counter(self.dropped_by_event) + Counter({why: len(ids) for why, ids in self.asked_for.items()}))

    @property
    def chosen(self) -> int:
        """Return the number of rows that the user wants trained."""
        return self.kept + sum(self.dropped_by_event.values())

    @cached_property
    def _remarks(self) -> set[tuple[int | None, Action, str | None]]:
        return {(event.row, event.action, event.media) for event in self.events if event.action in _REMARKS}

    def count_of(self, action: Action) -> int:
        return sum(event.action == action for event in self.events)

    def already_has(self, event: RowEvent) -> bool:
        """Return whether preprocessing reported this too. A video that training reads again shows its problem again."""
        return event.action in _REMARKS and (event.row, event.action, event.media) in self._remarks

    def asked_for_runs(self) -> Iterator[tuple[str, int, int]]:
        """Yield `asked_for` as ranges of (reason, first id, length), since `max_samples` can leave out millions."""
        for reason, ids in self.asked_for.items():
            for run in np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1):
                if len(run):
                    yield reason, int(run[0]), len(run)

    def describe(self, samples: int | None) -> list[str]:
        """Return the lines that the plan prints about the rows."""
        lines = [f"{count(self.in_files, 'row')} in the files"]
        lines += [f"  {number:,} dropped: {reason}" for reason, number in self.dropped.items()]
        if cut := self.count_of("cut"):
            lines.append(f"  {cut:,} cut to the length limit")
        if fitted := self.count_of("fitted"):
            lines.append(f"  {fitted:,} fitted to the length limit, with fewer or smaller frames")
        if self.repeats:
            lines.append(f"  {count(self.repeats, 'repeat')} from oversampling")
        is_packed = samples is not None and samples != self.kept + self.repeats
        lines.append(f"{count(self.kept, 'row')} to train on" + (f", in {samples:,} samples" if is_packed else ""))
        return lines


def checksum(rows: Sequence[int] | Ids) -> int:
    """Return a checksum of row ids that ignores their order. A count would miss one row trained in place of another."""
    if isinstance(rows, np.ndarray):
        residues = rows % _PRIME + 1
        return int((residues * residues % _PRIME * residues % _PRIME).sum()) % _PRIME
    return sum(pow(row % _PRIME + 1, 3, _PRIME) for row in rows) % _PRIME


@dataclass
class RowCounts:
    """Holds what happened to the rows of some batches, added up over the ranks."""

    events: list[RowEvent]
    recovered: list[int] = field(default_factory=list)  # rows that were used, and had failed before
    used: int = 0
    checksum: int = 0  # of the rows that were used
    samples: int = 0
    fillers: int = 0


@dataclass
class EpochTotals:
    """Holds the running totals of one epoch or evaluation. The field names are stored in checkpoints."""

    trained: int = 0
    skipped: int = 0
    dropped: int = 0  # in this epoch alone, as by drop_last
    cut: int = 0
    damaged: int = 0
    repeats: int = 0
    fillers: int = 0
    samples: int = 0  # trained; with packing, a sample has several rows
    checksum: int = 0  # of the rows trained, skipped and dropped
    is_partial: bool = False  # it is not known which rows were done before a resume
    fitted: int = 0
    skipped_rows: list[int] = field(default_factory=list)  # a checkpoint stores these with the rows that are done

    @property
    def known_skipped_rows(self) -> list[int] | None:
        """Return the skipped rows, or None after a resume from an older checkpoint that stored only their number."""
        return self.skipped_rows if len(self.skipped_rows) == self.skipped else None

    def add_batches(self, rows: RowCounts) -> None:
        self.trained += rows.used
        self.samples += rows.samples
        self.fillers += rows.fillers
        self.checksum = (self.checksum + rows.checksum) % _PRIME

    def add_events(self, events: Iterable[RowEvent]) -> None:
        for event in events:
            if event.action == "repeated":
                self.repeats += 1
            elif event.action != "flagged":
                setattr(self, event.action, getattr(self, event.action) + 1)
            if event.action in NOT_TRAINED and event.row is not None:
                self.checksum = (self.checksum + checksum([event.row])) % _PRIME
                if event.action == "skipped":
                    self.skipped_rows.append(event.row)

    def start_with(self, done: Ids | None, skipped: Ids | None) -> None:
        """Continue an epoch after a resume, given its finished rows and the skipped ones among them, where known."""
        if done is None:
            self.reset()
            self.is_partial = True
        elif not self.is_partial:
            if skipped is not None:
                self.skipped, self.skipped_rows = len(skipped), skipped.tolist()
            self.trained = len(done) - self.skipped - self.dropped
            self.checksum = checksum(done)

    def reset(self) -> None:
        vars(self).update(vars(EpochTotals()))

    def verify(self, title: str, expected: Ids) -> None:
        """Raise unless a complete epoch or evaluation had each `expected` row once. `title` names it in the message."""
        seen = self.trained + self.skipped + self.dropped
        if not self.is_partial and (seen, self.checksum) != (len(expected), checksum(expected)):
            raise ScheduleError(
                f"{title} does not add up. It had to hold {count(len(expected), 'row')}, each once, but the "
                f"{seen:,} that were trained, skipped or dropped are not those. Do all ranks have the same data, "
                "seed and sampler?"
            )

    def summarize(self, epoch: int, preprocessing: PreprocessingSummary | None, is_whole: bool) -> "EpochSummary":
        """Return the epoch's summary. A complete epoch also counts what preprocessing did, which holds for all."""
        counts = {name: getattr(self, name) for name in _SUMMARY_COUNTS}
        is_whole = is_whole and not self.is_partial
        summary = EpochSummary(epoch, is_whole, None, repeated=self.repeats, since_resume=self.is_partial, **counts)
        if preprocessing is not None and is_whole:
            summary.rows_in_files = preprocessing.in_files
            summary.trained -= preprocessing.pieces + preprocessing.repeats
            summary.dropped += preprocessing.in_files - preprocessing.kept
            summary.cut += preprocessing.count_of("cut")
            summary.fitted += preprocessing.count_of("fitted")
            summary.damaged += preprocessing.count_of("damaged")
            summary.repeated += preprocessing.repeats
        return summary

    def state_dict(self) -> Record:
        return {"epoch_totals": {name: value for name, value in vars(self).items() if name != "skipped_rows"}}

    def load_state_dict(self, state: Record) -> None:
        self.reset()
        vars(self).update(state["epoch_totals"])


@dataclass
class EpochSummary:
    """Holds a line of epochs.jsonl. In a full epoch of known files, trained + skipped + dropped = rows_in_files."""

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
        return f"Epoch {self.epoch}{part}: {self.describe_rows('trained')}; {count(self.fillers, 'filler')}"

    def describe_rows(self, verb: str) -> str:
        in_files = "" if self.rows_in_files is None else f", of {self.rows_in_files:,} in the files"
        fitted = f"{self.fitted:,} fitted, " if self.fitted else ""
        return (
            f"{count(self.trained, 'row')} {verb}, {self.skipped:,} skipped, {self.dropped:,} dropped{in_files}; "
            f"{self.cut:,} cut, {fitted}{self.damaged:,} damaged, {self.repeated:,} repeated"
        )

"""Where the rows of one split went in preprocessing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainfeed.rows.events import Action, RowEvent
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.console import count

_REMARKS: tuple[Action, ...] = ("cut", "fitted", "damaged", "flagged")


@dataclass
class PreprocessingSummary:
    """in_files = kept + the dropped, by note or as asked for. An epoch holds kept + repeats + pieces."""

    rows: Ids  # all that the split has in its files
    kept: int
    notes: list[RowEvent]
    dropped_by_note: dict[str, int]  # by reason
    asked_for: dict[str, Ids]  # the rows that the user chose not to train, by reason
    repeats: int  # further copies, from oversampling
    pieces: int  # further parts of rows that were split over several samples

    @property
    def in_files(self) -> int:
        return len(self.rows)

    @property
    def dropped(self) -> dict[str, int]:
        return dict(Counter(self.dropped_by_note) + Counter({why: len(ids) for why, ids in self.asked_for.items()}))

    @property
    def chosen(self) -> int:
        """The rows that the user wants trained."""
        return self.kept + sum(self.dropped_by_note.values())

    @cached_property
    def _remarks(self) -> set[tuple[int | None, Action, str | None]]:
        return {(note.row, note.action, note.media) for note in self.notes if note.action in _REMARKS}

    def has_told(self, note: RowEvent) -> bool:
        """A video that is read in preprocessing and again in training shows its flaw both times."""
        return note.action in _REMARKS and (note.row, note.action, note.media) in self._remarks

    def asked_for_runs(self) -> Iterator[tuple[str, int, int]]:
        """As a reason, a first id and a length: `max_samples` can leave out millions of rows."""
        for reason, ids in self.asked_for.items():
            for run in np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1):
                if len(run):
                    yield reason, int(run[0]), len(run)

    def describe(self, samples: int | None) -> list[str]:
        lines = [f"{count(self.in_files, 'row')} in the files"]
        lines += [f"  {number:,} dropped: {reason}" for reason, number in self.dropped.items()]
        if cut := sum(note.action == "cut" for note in self.notes):
            lines.append(f"  {cut:,} cut to the length limit")
        if fitted := sum(note.action == "fitted" for note in self.notes):
            lines.append(f"  {fitted:,} fitted to the length limit, with fewer or smaller frames")
        if self.repeats:
            lines.append(f"  {count(self.repeats, 'repeat')} from oversampling")
        is_packed = samples is not None and samples != self.kept + self.repeats
        lines.append(f"{count(self.kept, 'row')} to train on" + (f", in {samples:,} samples" if is_packed else ""))
        return lines

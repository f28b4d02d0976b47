"""Summarizes what preprocessing did to the rows of one split."""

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
        if cut := sum(event.action == "cut" for event in self.events):
            lines.append(f"  {cut:,} cut to the length limit")
        if fitted := sum(event.action == "fitted" for event in self.events):
            lines.append(f"  {fitted:,} fitted to the length limit, with fewer or smaller frames")
        if self.repeats:
            lines.append(f"  {count(self.repeats, 'repeat')} from oversampling")
        is_packed = samples is not None and samples != self.kept + self.repeats
        lines.append(f"{count(self.kept, 'row')} to train on" + (f", in {samples:,} samples" if is_packed else ""))
        return lines

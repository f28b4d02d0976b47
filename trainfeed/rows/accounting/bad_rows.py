"""Tracks the rows that cannot be used, and enforces `max_bad_rows`. Every rank keeps the same list."""

import math
from collections.abc import Iterable
from pathlib import Path

from trainfeed.errors import DataError
from trainfeed.rows.events import LOSING, RowEvent
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime.console import count, plain
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.redaction import redact_text

TRAINING = "train"  # the name of the training split
_LISTED = 20
_LEAST_STREAM_ROWS = 1000  # so that a stream's first bad rows do not end the run


class BadRows:
    """Lists the bad rows of one split. A row is listed from when it fails until it is next used."""

    def __init__(
        self, catalog: RowCatalog, max_bad_rows: int | None, split: str = TRAINING, folder: Path = Path()
    ) -> None:
        """Start an empty list. `folder` holds the rows.jsonl that the error message points to."""
        self.chosen: int | None = None  # the rows that the user wants trained; unknown for a stream
        self.streamed = 0
        self._catalog, self._split, self._folder = catalog, split, folder
        self._max_bad_rows = max_bad_rows
        self._failures: dict[int, RowEvent] = {}  # each row's latest failure, whether or not it counts
        self._counted: dict[str, str] = {}  # the message for each row that counts toward the limit

    def __len__(self) -> int:
        return len(self._counted)

    def __contains__(self, row: int) -> bool:
        return row in self._failures or str(row) in self._counted

    @property
    def limit(self) -> int:
        """Return `max_bad_rows`, which is 1% of the rows by default."""
        if self._max_bad_rows is not None:
            return self._max_bad_rows
        return math.ceil((self.chosen or max(self.streamed, _LEAST_STREAM_ROWS)) / 100)

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def add(self, events: Iterable[RowEvent]) -> None:
        for event in events:
            if event.action == "skipped" and event.row is not None:
                self._failures[event.row] = event
            if event.bad and event.action in LOSING:
                text = redact_text(self._catalog.describe(event))  # as a checkpoint stores it
                self._counted[text if event.row is None else str(event.row)] = text

    def remove(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._failures.pop(row, None)
            self._counted.pop(str(row), None)

    def failures_of(self, rows: Iterable[int]) -> tuple[RowEvent, ...]:
        return tuple(self._failures[row] for row in rows if row in self._failures)

    @property
    def is_over_limit(self) -> bool:
        return len(self) > self.limit

    def describe(self) -> str:
        where = "" if self._split == TRAINING else f" of the {self._split} set"
        return f"{count(len(self), 'row')}{where} cannot be used, and max_bad_rows is {self.limit}."

    def check(self) -> None:
        """Raise a DataError that lists the bad rows, if there are more than the limit allows."""
        if self.is_over_limit:
            listed = [f"  {plain(text)}" for text in list(self._counted.values())[:_LISTED]]
            raise DataError(
                f"{self.describe()} Fix or remove them (`trainfeed check CONFIG` finds them all), or raise "
                f"max_bad_rows. They are in {str(self._folder / 'rows.jsonl')!r}:\n" + "\n".join(listed)
            )

    def state_dict(self) -> Record:
        return {"bad_rows": dict(self._counted), "streamed_rows": self.streamed}

    def load_state_dict(self, state: Record) -> None:
        """Restore the list. Each row is tried again, since its file may have been fixed while the run was stopped."""
        for key, text in state["bad_rows"].items():
            self._counted[key] = text
            if key.isdecimal():
                self._failures[int(key)] = RowEvent(int(key), "skipped", "bad before the resume", bad=True)

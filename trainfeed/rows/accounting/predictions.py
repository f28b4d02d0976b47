"""Completes a framework's file of predictions, so that it has one line for each row, in the rows' order."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainfeed.rows.accounting.totals import PreprocessingSummary
from trainfeed.rows.events import NOT_TRAINED, RowEvent
from trainfeed.rows.row_ids import Ids, RowCatalog, SampleRowIds


@dataclass(frozen=True)
class PredictionFile:
    """Describes a file of JSON lines in which a framework writes one line for each sample that it was given."""

    path: Path
    written_by: str  # the trainer's method
    appends: bool  # each evaluation adds its lines to those of the earlier ones


def expected_order(row_ids: SampleRowIds, preprocessing: PreprocessingSummary, evaluation_rows: Ids) -> Ids:
    """Return the rows of a split in the order that they would have if preprocessing had dropped none."""
    given = evaluation_rows[np.isin(evaluation_rows, preprocessing.rows)]
    order = given if np.isin(row_ids.ids, given).all() else row_ids.ids
    dropped = [event.row for event in preprocessing.events if event.action == "dropped" and event.row is not None]
    missing = np.setdiff1d(np.array(dropped, np.int64), order)
    is_in_file_order = np.all(np.diff(order) >= 0)
    return np.insert(order, np.searchsorted(order, missing) if is_in_file_order else len(order), missing)


@dataclass(frozen=True)
class PredictedRows:
    """Says which row each line of one prediction pass belongs to."""

    catalog: RowCatalog
    expected: Ids  # the rows that need a line, in order
    given: Ids  # the rows that the framework wrote lines for. Any further lines only even out the ranks
    events: list[RowEvent]

    def complete(self, path: Path, start: int) -> None:
        """Rewrite the file from byte `start` on. The lines of good rows stay as the framework wrote them."""
        with open(path, "r+b") as file:
            file.seek(start)
            written = file.read().splitlines()
            lines = list(self._lines(written))
            if lines != written:
                file.seek(start)
                file.writelines(line + b"\n" for line in lines)
                file.truncate()

    def _lines(self, written: list[bytes]) -> Iterator[bytes]:
        by_row: dict[int, deque[bytes]] = defaultdict(deque)
        for row, line in zip(self.given.tolist(), written, strict=False):
            by_row[row].append(line)
        errors = {event.row: event.why for event in self.events if event.action in NOT_TRAINED}
        empty = dict.fromkeys(json.loads(written[0])) if written else {}
        for row in self.expected.tolist():
            if row not in errors and by_row[row]:
                yield by_row[row].popleft()
                continue
            place = self.catalog.place(row)
            error = errors.get(row, "the framework wrote no prediction for it")
            record = {**empty, "error": error, "file": place.file, "row": place.row}
            yield json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")

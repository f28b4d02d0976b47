"""Logs every row that was not used as written, with separate totals and a separate limit for each data split.

Every rank keeps the same totals. Only one writes the files. `PredictedRows` completes a framework's file of
predictions, so that it has one line for each row, in the rows' order.
"""

import json
import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from trainfeed.errors import DataError
from trainfeed.rows.events import NOT_TRAINED, RowEvent
from trainfeed.rows.row_ids import Ids, RowCatalog, SampleRowIds
from trainfeed.rows.totals import TRAINING, EpochSummary, EpochTotals, PreprocessingSummary, RowCounts
from trainfeed.runtime import console, json_files
from trainfeed.runtime.console import count, plain
from trainfeed.runtime.json_files import JsonLinesLog, Record
from trainfeed.runtime.redaction import redact_text
from trainfeed.runtime.session import Session

_LISTED = 20
_LEAST_STREAM_ROWS = 1000  # so that a stream's first bad rows do not end the run
# Rows that the user asked to have deleted can be most of a dataset.
_PRINTED, _PRINTED_BAD = 20, 1000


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
    def ids(self) -> list[int]:
        """Return the ids of the rows that count toward the limit, where they have one."""
        return [int(key) for key in self._counted if key.isdecimal()]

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
        """List the rows that these events report as skipped or bad."""
        for event in events:
            if event.action == "skipped" and event.row is not None:
                self._failures[event.row] = event
            if event.bad and event.action in NOT_TRAINED:
                text = redact_text(self._catalog.describe(event))  # as a checkpoint stores it
                self._counted[text if event.row is None else str(event.row)] = text

    def remove(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._failures.pop(row, None)
            self._counted.pop(str(row), None)

    def failures_of(self, rows: Iterable[int]) -> tuple[RowEvent, ...]:
        """Return the latest failure of each of these rows that has one."""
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


def line_of(catalog: RowCatalog, event: RowEvent) -> Record:
    """Return the line of rows.jsonl for an event."""
    place = catalog.place(event.row)
    line: Record = {"action": event.action, "file": place.file, "row": place.row}
    if place.line is not None:
        line["line"] = place.line
    line.update(reason=event.reason, why=event.why, bad=event.bad)
    optional = {"video": event.video, "media": event.media, "excerpt": event.excerpt, "fault": event.fault}
    return line | {name: value for name, value in optional.items() if value}


class Ledger:
    """Owns the files that all splits of a run share: rows.jsonl, epochs.jsonl and splits.jsonl."""

    def __init__(self, session: Session, catalog: RowCatalog, output_dir: str, trains: bool) -> None:
        """Choose the files. A run that does not train gets a subfolder, so it keeps the logs of an earlier training."""
        self.folder = Path(output_dir, json_files.FOLDER, "" if trains else json_files.EVALUATION_FOLDER)
        self.catalog, self.max_bad_rows = catalog, session.settings.max_bad_rows
        names = ("rows", "epochs", "splits") if session.world.is_rank0 else ()
        self._logs = {name: JsonLinesLog(self.folder / f"{name}.jsonl") for name in names}
        self._printed: set[str] = set()

    def open(self, step: int = 0, earlier: Path | None = None) -> None:
        """Start the files. Keep the lines of steps 1 to `step`, from the folder `earlier` if it is given."""
        for log in self._logs.values():
            log.restart(step, earlier)

    def append(self, log: str, line: Record) -> None:
        """Add a line to the file `log`: "rows", "epochs" or "splits". Only rank 0 writes."""
        if self._logs:
            self._logs[log].append([line])

    def append_events(self, events: list[RowEvent], fields: Record) -> None:
        """Write a line for each event, with `fields` added, and print the events that need the user's attention."""
        if not self._logs or not events:
            return
        self._logs["rows"].append({**line_of(self.catalog, event), **fields} for event in events)
        for event in events:
            if event.bad or event.action in ("skipped", "damaged", "flagged"):
                self._print(event)

    def _print(self, event: RowEvent) -> None:
        if len(self._printed) >= (_PRINTED_BAD if event.bad else _PRINTED):
            return
        text = self.catalog.describe(event)
        if text not in self._printed:
            self._printed.add(text)
            console.say(f"{event.action.capitalize()}: {text}")


class SplitLedger:
    """Accounts for the rows of one split: the training set, an evaluation set, or the set to predict on.

    The totals cover one training epoch or one evaluation. Every rank must make the same calls with the same values.
    """

    def __init__(self, ledger: Ledger, name: str, preprocessing: PreprocessingSummary | None = None) -> None:
        self.name = name
        self.preprocessing = preprocessing  # what preprocessing did; None for a stream
        self.bad_rows = BadRows(ledger.catalog, ledger.max_bad_rows, name, ledger.folder)
        self.totals = EpochTotals()
        self._ledger = ledger
        self._fields: Record = {} if name == TRAINING else {"evaluation": True, "split": name}
        self._written: set[RowEvent] = set()
        self._last_printed = ""

    def record_preprocessing(self) -> None:
        """Write what preprocessing did to the rows. It holds for every epoch or evaluation."""
        if (preprocessing := self.preprocessing) is None:
            return
        fields = {"epoch": None, **self._fields}
        for reason, first, length in preprocessing.asked_for_runs():
            self._ledger.append_events([RowEvent(first, "dropped", reason)], {**fields, "rows": length})
        self._ledger.append_events(preprocessing.events, fields)
        self.bad_rows.chosen = preprocessing.chosen
        self.bad_rows.add(preprocessing.events)

    def record(self, rows: RowCounts, epoch: int | None, step: int, checks_limit: bool = True) -> None:
        """Add some batches to the current epoch or evaluation.

        Raises:
            DataError: Too many rows are bad. The batches are then logged, but are not in the totals.
        """
        events = [event for event in rows.events if not (self.preprocessing and self.preprocessing.already_has(event))]
        self._ledger.append_events(self._to_write(events), {"epoch": epoch, "step": step, **self._fields})
        self.bad_rows.remove(rows.recovered)
        self.bad_rows.add(events)
        if self.name == TRAINING:
            self.bad_rows.streamed += rows.used
        else:  # each evaluation reads the same rows again
            self.bad_rows.streamed = max(self.bad_rows.streamed, self.totals.trained + rows.used)
        if checks_limit and events:
            self.bad_rows.check()
        self.totals.add_batches(rows)
        self.totals.add_events(events)

    def _to_write(self, events: list[RowEvent]) -> list[RowEvent]:
        """Return the events to log. Each evaluation reads the same rows, so only its new events are written."""
        if self.name == TRAINING:
            return events
        new = [event for event in dict.fromkeys(events) if event not in self._written]
        self._written.update(new)
        return new

    def end_pass(self, epoch: int, step: int, is_whole: bool, expected: Ids | None) -> None:
        """Log the totals of an epoch or evaluation. If it is complete, check that it had each `expected` row once."""
        summary = self.totals.summarize(epoch, None if expected is None else self.preprocessing, is_whole)
        if self.name == TRAINING:
            console.say(str(summary))
            self._ledger.append("epochs", {"step": step, **asdict(summary)})
        else:
            self._log_evaluation(summary, step)
        if is_whole and expected is not None:
            self.totals.verify(f"Epoch {epoch}" if self.name == TRAINING else f"The {self.name} set", expected)

    def _log_evaluation(self, summary: EpochSummary, step: int) -> None:
        kept = ("rows_in_files", "skipped", "dropped", "cut", "fitted", "damaged")
        counts = {"used": summary.trained, **{name: getattr(summary, name) for name in kept}}
        self._ledger.append("splits", {"step": step, "split": self.name, **counts})
        text = f"The {self.name} set: {summary.describe_rows('used')}"
        if text != self._last_printed:
            self._last_printed = text
            console.say(text)


def stop_if_too_many_are_bad(
    session: Session, catalog: RowCatalog, summaries: Mapping[str, PreprocessingSummary | None], output_dir: str
) -> None:
    """Check each split's limit as soon as preprocessing is done.

    If the run may go on, nothing is written or printed here: the run's own ledger does that later.
    """
    ledger = Ledger(session, catalog, output_dir, trains=TRAINING in summaries)
    for name, preprocessing in summaries.items():
        if preprocessing is None:
            continue
        split = SplitLedger(ledger, name, preprocessing)
        split.bad_rows.chosen = preprocessing.chosen
        split.bad_rows.add(preprocessing.events)
        if split.bad_rows.is_over_limit:
            ledger.open(sys.maxsize)  # keep the steps of a run that was to be resumed
            split.record_preprocessing()
            split.bad_rows.check()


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
    """Says which row each line of one prediction run belongs to."""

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

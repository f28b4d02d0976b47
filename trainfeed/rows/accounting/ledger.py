"""The logs of every row that was not used as written, with separate totals and a separate limit for each data split.

Every rank keeps the same totals. Only one writes the files.
"""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from trainfeed.rows.accounting.bad_rows import TRAINING, BadRows
from trainfeed.rows.accounting.preprocessing_summary import PreprocessingSummary
from trainfeed.rows.accounting.totals import EpochSummary, EpochTotals, RowCounts
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_ids import Ids, RowCatalog
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import JsonLinesLog, Record
from trainfeed.runtime.session import Session

# Rows that the user asked to have deleted can be most of a dataset.
_PRINTED, _PRINTED_BAD = 20, 1000


def line_of(catalog: RowCatalog, note: RowEvent) -> Record:
    place = catalog.place(note.row)
    line: Record = {"action": note.action, "file": place.file, "row": place.row}
    if place.line is not None:
        line["line"] = place.line
    line.update(reason=note.reason, why=note.why, bad=note.bad)
    optional = {"video": note.video, "media": note.media, "excerpt": note.excerpt, "fault": note.fault}
    for name, value in optional.items():
        if value:
            line[name] = value
    return line


class Ledger:
    """Owns the files that all splits of a run share: rows.jsonl, epochs.jsonl and splits.jsonl."""

    def __init__(self, session: Session, catalog: RowCatalog, output_dir: str, trains: bool) -> None:
        """A run that does not train gets a subfolder, so that it leaves the logs of an earlier training whole."""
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
        if self._logs:
            self._logs[log].append([line])

    def append_notes(self, notes: list[RowEvent], fields: Record) -> None:
        """Write a line for each note, with `fields` added, and print the notes that need the user's attention."""
        if not self._logs or not notes:
            return
        self._logs["rows"].append({**line_of(self.catalog, note), **fields} for note in notes)
        for note in notes:
            if note.bad or note.action in ("skipped", "damaged", "flagged"):
                self._print(note)

    def _print(self, note: RowEvent) -> None:
        if len(self._printed) >= (_PRINTED_BAD if note.bad else _PRINTED):
            return
        text = self.catalog.describe(note)
        if text not in self._printed:
            self._printed.add(text)
            console.say(f"{note.action.capitalize()}: {text}")


class SplitLedger:
    """Accounts for the rows of one split: the training set, an evaluation set, or the set to predict on.

    A pass is one training epoch, or one evaluation. Every rank must make the same calls with the same values.
    """

    def __init__(self, ledger: Ledger, name: str, account: PreprocessingSummary | None = None) -> None:
        self.name = name
        self.account = account  # what preprocessing did; None for a stream
        self.bad_rows = BadRows(ledger.catalog, ledger.max_bad_rows, name, ledger.folder)
        self.totals = EpochTotals()
        self._ledger = ledger
        self._fields: Record = {} if name == TRAINING else {"evaluation": True, "split": name}
        self._written: set[RowEvent] = set()
        self._last_printed = ""

    def record_preprocessing(self) -> None:
        """Write what preprocessing did to the rows. It holds for every pass."""
        if (account := self.account) is None:
            return
        fields = {"epoch": None, **self._fields}
        for reason, first, length in account.asked_for_runs():
            self._ledger.append_notes([RowEvent(first, "dropped", reason)], {**fields, "rows": length})
        self._ledger.append_notes(account.notes, fields)
        self.bad_rows.chosen = account.chosen
        self.bad_rows.add(account.notes)

    def record(self, rows: RowCounts, epoch: int | None, step: int, checks_limit: bool = True) -> None:
        """Add some batches to the current pass.

        Raises:
            DataError: Too many rows are bad. The batches are then logged, but are not in the totals.
        """
        notes = [note for note in rows.notes if not (self.account and self.account.has_told(note))]
        self._ledger.append_notes(self._to_write(notes), {"epoch": epoch, "step": step, **self._fields})
        self.bad_rows.remove(rows.recovered)
        self.bad_rows.add(notes)
        if self.name == TRAINING:
            self.bad_rows.streamed += rows.used
        else:  # each evaluation reads the same rows again
            self.bad_rows.streamed = max(self.bad_rows.streamed, self.totals.trained + rows.used)
        if checks_limit and notes:
            self.bad_rows.check()
        self.totals.add_batches(rows)
        self.totals.add_notes(notes)

    def _to_write(self, notes: list[RowEvent]) -> list[RowEvent]:
        """Each evaluation meets the same rows, so only its new notes are written."""
        if self.name == TRAINING:
            return notes
        new = [note for note in dict.fromkeys(notes) if note not in self._written]
        self._written.update(new)
        return new

    def end_pass(self, epoch: int, step: int, is_whole: bool, expected: Ids | None) -> None:
        """Log the totals of a pass. If it is whole, check that it accounts for the `expected` rows, each once."""
        can_verify = is_whole and expected is not None
        summary = self.totals.summed_up(epoch, self.account if can_verify else None, is_whole)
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
    session: Session, catalog: RowCatalog, accounts: Mapping[str, PreprocessingSummary | None], output_dir: str
) -> None:
    """Check each split's limit as soon as preprocessing is done.

    If the run may go on, nothing is written or printed here: the run's own ledger does that later.
    """
    ledger = Ledger(session, catalog, output_dir, trains=TRAINING in accounts)
    for name, account in accounts.items():
        if account is None:
            continue
        split = SplitLedger(ledger, name, account)
        split.bad_rows.chosen = account.chosen
        split.bad_rows.add(account.notes)
        if split.bad_rows.is_over_limit:
            ledger.open(sys.maxsize)  # keep the steps of a run that was to be resumed
            split.record_preprocessing()
            split.bad_rows.check()

"""rows.jsonl and epochs.jsonl: every row that was not trained as written. Every rank keeps the books; one writes."""

import sys
from dataclasses import asdict
from pathlib import Path

from trainfeed.rows.account import Account
from trainfeed.rows.bad_rows import BadRows
from trainfeed.rows.notes import Note
from trainfeed.rows.origins import Catalog
from trainfeed.rows.totals import EpochSummary
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Log, Record
from trainfeed.runtime.session import Session

# Rows that the user asked to have deleted can be most of a dataset.
_PRINTED, _PRINTED_BAD = 20, 1000


def line_of(catalog: Catalog, note: Note) -> Record:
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
    def __init__(self, folder: Path, catalog: Catalog, max_bad_rows: int | None, writes: bool) -> None:
        self.bad_rows = BadRows(catalog, max_bad_rows)
        self._catalog = catalog
        self._rows = Log(folder / "rows.jsonl") if writes else None
        self._epochs = Log(folder / "epochs.jsonl") if writes else None
        self._printed: set[str] = set()
        self._evaluated: set[Note] = set()
        self._is_open = False

    def open(self, step: int, earlier: Path | None, account: Account | None) -> None:
        """Start the files, keeping what steps 1 to `step` wrote. What preprocessing did holds for every epoch."""
        self._is_open = True
        if self._rows and self._epochs:
            self._rows.restart(step, earlier)
            self._epochs.restart(step, earlier)
        if account is None:
            return
        self.bad_rows.chosen = account.chosen
        if self._rows:
            self._rows.append(
                {**line_of(self._catalog, Note(first, "dropped", reason)), "epoch": None, "rows": length}
                for reason, first, length in account.asked_for_runs()
            )
        self.record(account.notes, None)

    def record(self, notes: list[Note], epoch: int | None, step: int | None = None, evaluation: bool = False) -> None:
        """Raises DataError once too many rows are bad. `epoch` is None for what holds in every epoch."""
        if not notes:
            return
        if not self._is_open:  # an evaluation without training
            self.open(0, None, None)
        if self._rows:
            when: Record = {"epoch": epoch}
            if step is not None:
                when["step"] = step
            if evaluation:
                when["evaluation"] = True
            self._rows.append({**line_of(self._catalog, note), **when} for note in notes)
            for note in notes:
                if note.bad or note.action in ("skipped", "damaged", "flagged"):
                    self._tell(note)
        self.bad_rows.add(notes)
        self.bad_rows.check()

    def record_evaluation(self, notes: list[Note], recovered: list[int], step: int) -> None:
        """Each evaluation meets the same rows, so only what is new is written."""
        self.bad_rows.remove(recovered)
        self.bad_rows.add(notes)
        new = [note for note in dict.fromkeys(notes) if note not in self._evaluated and note.action != "repeated"]
        self._evaluated.update(new)
        self.record(new, None, step, evaluation=True)

    def _tell(self, note: Note) -> None:
        if len(self._printed) >= (_PRINTED_BAD if note.bad else _PRINTED):
            return
        text = self._catalog.describe(note)
        if text not in self._printed:
            self._printed.add(text)
            console.say(f"{note.action.capitalize()}: {text}")

    def close_epoch(self, summary: EpochSummary, step: int) -> None:
        console.say(str(summary))
        if self._epochs:
            self._epochs.append([{"step": step, **asdict(summary)}])


def stop_if_too_many_are_bad(session: Session, catalog: Catalog, account: Account, output_dir: str) -> None:
    """Once preprocessing is done. If the run may go on, nothing is written or said: the run's own ledger does that."""
    bad_rows = BadRows(catalog, session.settings.max_bad_rows)
    bad_rows.chosen = account.chosen
    bad_rows.add(account.notes)
    if len(bad_rows) > bad_rows.limit:
        ledger = Ledger(
            Path(output_dir) / json_files.FOLDER, catalog, session.settings.max_bad_rows, session.world.is_first
        )
        ledger.open(sys.maxsize, None, account)  # it raises, and keeps the steps of a run that was to be resumed

"""rows.jsonl, the count of bad rows, and each epoch's total. Every rank keeps the same books; rank 0 writes them."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainfeed import console, store
from trainfeed.console import count
from trainfeed.errors import DataError
from trainfeed.schedule.notes import Note
from trainfeed.schedule.provenance import LEFT_OUT, Account, Origins

_PRINTED, _PRINTED_BAD = 20, 1000
_STREAM_ALLOWANCE = 10


def bad_row_limit(setting: int | None, rows: int) -> int:
    return math.ceil(rows / 100) if setting is None else setting


def describe(origins: Origins, note: Note) -> str:
    where = origins.name(note.row) + (f" starting {note.excerpt!r}" if note.excerpt else "")
    return f"{where}: {note.why}"


def line(origins: Origins, note: Note, **when: Any) -> dict[str, Any]:
    extras = {name: value for name in ("video", "excerpt") if (value := getattr(note, name))}
    about = {"action": note.action, **origins.place(note.row), **when}
    return {**about, "reason": note.reason, "why": note.why, "bad": note.bad, **extras}


def describe_account(account: Account, samples: int | None) -> list[str]:
    lines = [f"{count(account.in_files, 'row')} in the files"]
    lines += [f"  {number:,} removed: {reason}" for reason, number in account.removed.items()]
    cut = sum(note.action == "cut" for note in account.notes)
    lines += [f"  {cut:,} cut to the length limit"] * bool(cut)
    lines += [f"  {count(account.repeats, 'repeat')} from oversampling"] * bool(account.repeats)
    packed = samples is not None and samples != account.kept + account.repeats
    return [*lines, f"{count(account.kept, 'row')} to train on" + (f", in {samples:,} samples" if packed else "")]


class Ledger:
    def __init__(self, folder: Path, origins: Origins, max_bad_rows: int | None, writes: bool) -> None:
        self.origins = origins
        self.totals: Counter[str] = Counter()  # of the current epoch
        self.rows: int | None = None  # in the files; None for a stream
        self._log = store.Log(folder / "rows.jsonl") if writes else None
        self._max_bad_rows = max_bad_rows
        self._bad: dict[str, str] = {}
        self._printed: set[str] = set()
        self._streamed = 0
        self._is_open = False

    def open(self, step: int, earlier: Path | None, account: Account | None) -> None:
        """Start the file, keeping what steps 1 to `step` wrote. What preprocessing did holds for every epoch."""
        self._is_open = True
        if self._log:
            self._log.restart(step, earlier)
        if account is None:
            return
        self.rows = account.in_files
        if self._log:
            note = Note(None, "dropped", LEFT_OUT)
            self._log.append(
                {**line(self.origins, note, epoch=None), **self.origins.place(first), "rows": last - first + 1}
                for first, last in account.left_out_runs()
            )
        self.record(account.notes, epoch=None)

    def record(self, notes: list[Note], **when: Any) -> None:
        if not notes:
            return
        if not self._is_open:  # an evaluation without training
            self.open(0, None, None)
        if self._log:
            self._log.append(line(self.origins, note, **when) for note in notes)
        for note in notes:
            if note.bad or note.action in ("skipped", "damaged"):
                self._tell(note)
        self._check()

    def _tell(self, note: Note) -> None:
        text = describe(self.origins, note)
        if note.bad:
            self._bad[text if note.row is None else str(note.row)] = text
        # Rows that the user asked to have deleted can be most of a dataset.
        if text not in self._printed and len(self._printed) < (_PRINTED_BAD if note.bad else _PRINTED):
            self._printed.add(text)
            console.say(f"{'Trained with what is readable' if note.action == 'damaged' else 'Skipped'}: {text}")

    def _check(self) -> None:
        limit = bad_row_limit(self._max_bad_rows, self.rows or max(self._streamed, _STREAM_ALLOWANCE * 100))
        if len(self._bad) > limit:
            listed = [f"  {console.plain(text)}" for text in list(self._bad.values())[:_PRINTED]]
            raise DataError(
                f"{count(len(self._bad), 'row')} cannot be used, and max_bad_rows is {limit}. Mend or remove them "
                "(`trainfeed check CONFIG` finds them all), or raise max_bad_rows. They are in trainfeed/rows.jsonl "
                "in the output folder:\n" + "\n".join(listed)
            )

    def add(self, totals: Counter[str], notes: Iterable[Note]) -> None:
        self._streamed += round(totals["samples"])
        self.totals.update({name: round(totals[name]) for name in ("samples", "skipped", "repeats", "fillers")})
        self.totals.update(note.action for note in notes if note.action in ("cut", "dropped"))

    def close_epoch(self, epoch: int, unit: str, whole: bool) -> None:
        totals, self.totals = self.totals, Counter()
        console.say(
            f"Epoch {epoch}{'' if whole else ', in part'}: {count(totals['samples'], unit)} trained, "
            f"{totals['skipped']:,} skipped, {totals['dropped']:,} dropped, {totals['cut']:,} cut, "
            f"{totals['repeats']:,} repeated; {count(totals['fillers'], 'filler')}"
        )

    def state(self, mid_epoch: bool) -> dict[str, Any]:
        return {"epoch_totals": dict(self.totals) if mid_epoch else {}, "bad_rows": self._bad}

    def restore(self, state: dict[str, Any]) -> None:
        self.totals = Counter(state["epoch_totals"])
        self._bad.update(state["bad_rows"])

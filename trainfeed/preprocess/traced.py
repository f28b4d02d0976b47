"""The main process's side of a map: it collects the notes, and accounts for every row that went in."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainfeed import console
from trainfeed.errors import DataError
from trainfeed.preprocess import workers
from trainfeed.preprocess.step import RECORD, RowFailure, Step
from trainfeed.schedule import ledger
from trainfeed.schedule.notes import Note
from trainfeed.schedule.provenance import ROW, Origins, Provenance, column, has_ids

_EXPLAINED = 10


def _parsed(records: Any) -> Iterator[dict[str, Any]]:
    return (json.loads(text.as_py()) for text in records)


@dataclass
class TracedMap:
    step: Step
    provenance: Provenance
    workers: int | None
    workers_setting: str
    notes_recur: bool = False  # training encodes each row again, and records its cuts and damage then
    agree: Callable[[bool], bool] = bool  # where all ranks must redo a map together

    def run(self, dataset: Any, mapped: Callable[[bool], Any]) -> Any:
        """`mapped(afresh)` has the framework map `dataset` with the step, ignoring its cache if asked."""
        if not has_ids(dataset):
            return mapped(False)
        before = Origins.read(self.provenance.sources, dataset)
        result, records = self._attempt(mapped, False, before)
        looks = not int(os.environ.get("LOCAL_RANK") or 0)  # the others read the cache that it leaves
        if self.agree(looks and any(map(self.step.is_stale, _parsed(records)))):
            console.say("A video has changed since the dataset was cached. Mapping it again.")
            result, records = self._attempt(mapped, True, before)
        if not has_ids(result) or not len(result):
            raise self._nothing_left(dataset, before)

        notes = [Note(**note) for record in _parsed(records) for note in record["notes"]]
        after = Origins.read(self.provenance.sources, result)
        # A record needs a surviving row to ride on, so those of a worker's last rows can be missing.
        unexplained = np.flatnonzero(
            ~np.isin(before.ids, np.union1d(after.ids, [n.row for n in notes if n.row is not None]))
        )
        notes += self._explain(dataset, unexplained)
        self.provenance.notes += [note for note in notes if note.action == "dropped" or not self.notes_recur]
        self.provenance.video_seconds.append(
            np.array([s for record in _parsed(records) for s in record["seconds"]], np.float32)
        )
        self.provenance.note_spread(before, after)
        return result.remove_columns(RECORD)

    def _attempt(self, mapped: Callable[[bool], Any], afresh: bool, names: Origins) -> tuple[Any, Any]:
        import pyarrow.compute as pc

        try:
            with workers.watched(self.workers, names, self.workers_setting):
                result = mapped(afresh)
        except RowFailure as failure:
            raise DataError(f"Cannot preprocess {names.name(failure.args[0])}: {failure.args[1]}") from failure
        if RECORD not in (getattr(result, "column_names", None) or ()):
            return result, []
        texts = column(result, RECORD)
        return result, texts.filter(pc.not_equal(texts, ""))

    def _explain(self, dataset: Any, positions: Any) -> list[Note]:
        notes: list[Note] = []
        for position in positions.tolist():
            notes += self.step.outcome_of(dataset[position : position + 1]).notes
        return [note for note in notes if note.action == "dropped"]

    def _nothing_left(self, dataset: Any, names: Origins) -> DataError:
        notes = self._explain(dataset, np.arange(min(len(dataset), _EXPLAINED)))
        listed = "".join(f"\n  {console.plain(ledger.describe(names, note))}" for note in notes)
        return DataError(f"None of the dataset's {len(column(dataset, ROW)):,} rows can be used. The first:{listed}")

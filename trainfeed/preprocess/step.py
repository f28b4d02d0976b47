"""The function that a dataset map calls, in whichever process it runs."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainfeed import activation, journal, scratch
from trainfeed.preprocess import workers
from trainfeed.schedule.notes import UNREADABLE, Note, excerpt_of, from_journal
from trainfeed.schedule.provenance import ROW

Row = dict[str, Any]
Batch = dict[str, list[Any]]
# What happened to a batch's rows, as JSON on one row that survived. In the table, it is cached with the result.
RECORD = "trainfeed_record"


class RowFailure(Exception):
    """Its arguments are the row's id and the cause. Only the main process can name the row."""


@dataclass
class Outcome:
    samples: list[Row] = field(default_factory=list)  # each with ROW
    notes: list[Note] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # each video's length


def rows_of(batch: Mapping[str, Any]) -> list[Row]:
    columns = {name: batch[name] for name in batch}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def batch_of(rows: list[Row]) -> Batch:
    return {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}


class Step:
    """Subclasses implement `transform`, or `run` where rows depend on each other."""

    purpose: journal.Purpose = "count"
    media_root = ""  # where a video may also be looked for

    def __init__(self) -> None:
        self._token = activation.Token()
        self._unsent = Outcome()
        self._columns: list[str] = []

    def transform(self, row: Row, row_id: int | None) -> list[Row] | Note:
        """The samples that a row becomes, or why it becomes none."""
        raise NotImplementedError

    def excuse(self, row_id: int | None, error: Exception) -> Note | None:
        """None if the error must end the run."""
        raise NotImplementedError

    def run(self, rows: list[Row], ids: list[Any]) -> Outcome:
        outcome = Outcome()
        for row, row_id in zip(rows, ids, strict=True):
            excerpt = excerpt_of(row) if row_id is None else None
            workers.holding(ids, row_id)
            with journal.keep(self.purpose, share=True) as book:
                result = self._transformed(row, row_id)
            notes = [result] if isinstance(result, Note) else from_journal(row_id, book)
            outcome.notes += [dataclasses.replace(note, excerpt=excerpt) for note in notes]
            outcome.samples += [] if isinstance(result, Note) else [{**sample, ROW: row_id} for sample in result]
            outcome.seconds.update(book.durations)
            for read in book.reads if row_id is None and self.purpose == "train" else ():
                scratch.post({"read": vars(read)})
        return outcome

    def _transformed(self, row: Row, row_id: int | None) -> list[Row] | Note:
        try:
            return self.transform(row, row_id)
        except Exception as error:
            if (note := self.excuse(row_id, error)) is None:
                raise RowFailure(row_id, repr(error)) from error
            return note

    def outcome_of(self, batch: Mapping[str, Any]) -> Outcome:
        rows = rows_of(batch)
        return self.run(rows, [row.pop(ROW, None) for row in rows])

    def __call__(self, batch: Mapping[str, Any], **_: Any) -> Batch:
        workers.settle()
        outcome = self.outcome_of(batch)
        scratch.begin()
        samples = batch_of(outcome.samples)
        if ROW in batch:
            self._attach(outcome, samples)
        else:  # a stream, mapped while it trains
            samples.pop(ROW, None)
            for note in outcome.notes:
                scratch.post({"note": dataclasses.asdict(note)})
        self._columns = list(samples) or self._columns
        return samples or {name: [] for name in self._columns or [ROW]}

    def _attach(self, outcome: Outcome, samples: Batch) -> None:
        unsent = self._unsent
        unsent.notes += outcome.notes
        unsent.seconds.update(outcome.seconds)
        if samples:
            unreadable = [note.video for note in unsent.notes if note.reason == UNREADABLE and note.video]
            record = {
                "notes": list(map(dataclasses.asdict, unsent.notes)),
                "seconds": list(unsent.seconds.values()),
                "sizes": {video: self._sizes(video) for video in [*unsent.seconds, *unreadable]},
                "timeout": activation.settings().video_timeout if unreadable else None,
            }
            samples[RECORD] = [json.dumps(record)] + [""] * (len(outcome.samples) - 1)
            self._unsent = Outcome()

    def is_stale(self, record: dict[str, Any]) -> bool:
        """Whether a video of a cached batch has been replaced, has arrived, or may now have time enough."""
        if record["timeout"] not in (None, activation.settings().video_timeout):
            return True
        return any(self._sizes(video) != sizes for video, sizes in record["sizes"].items())

    def _sizes(self, video: str) -> list[int]:
        """Not the change times, which differ between each node's copy of the data."""
        sizes = []
        for path in dict.fromkeys([video, os.path.join(self.media_root, video)]):
            with contextlib.suppress(OSError, ValueError):
                sizes.append(os.stat(path).st_size)
        return sizes

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unsent": Outcome(), "_columns": []}  # the pickle is the cache key

"""Gives each row of a data set one result in `swift infer`. Stock drops some bad rows, and stops at the others."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import datasets
import numpy as np

from swift_ext.data.dataset_hooks import SwiftDatasetHooks
from swift_ext.data.preprocessing import event_of
from swift_ext.framework import SwiftFramework
from swift_ext.modules import swift_module
from swift_ext.patches import NAME, SwiftSession
from trainfeed.errors import DataError
from trainfeed.rows import video_names
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import ends_the_run
from trainfeed.rows.row_ids import ROW, Ids, SampleRowIds, has_ids
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original
from trainfeed.runtime.redaction import redact_text
from trainfeed.video.sources import arrow_refs

_LISTED = 10
# Text, since ms-swift's metrics fail on None.
_NO_ANSWER = SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=""), logprobs=None)])


class BatchInference:
    """Follows the rows of one `swift infer` from their files to their results."""

    def __init__(self, session: SwiftSession, args: Any) -> None:
        self._session, self._args = session, args
        session.framework = SwiftFramework(NAME, None, (), vars(args))
        self._provenance = session.framework.provenance
        self._dropped: dict[int, RowEvent] = {}  # while loading
        self._failed: list[RowEvent] = []  # of the rows that this rank wrote a result for
        self._answered = 0

    def install(self) -> None:
        session, pipeline = self._session, swift_module("infer").SwiftInfer
        if not self._args.streaming:
            # Training's own hooks drop the same rows as in training, so `split_dataset_ratio` holds out the same ones.
            session.patch_loading(SwiftDatasetHooks(session, self._provenance, self._args.ddp_timeout))
            session.patches.wrap(pipeline, "_prepare_val_dataset", self._load)
        if self._args.stream:
            session.patches.wrap(pipeline, "infer_single", self._infer_streamed)
        else:  # stock has no such method, and passes the name on to the engine
            session.patches.set(pipeline, "infer", lambda *args, **kwargs: self._infer(*args, **kwargs))
        session.patches.wrap(pipeline, "infer_dataset", self._sum_up)

    def _load(self, original: Original, pipeline: object, /) -> datasets.Dataset:
        """Return the rows to answer, with an empty row in the place of each that loading dropped."""
        dataset = original(pipeline)
        console.say(*map(str, self._session.framework.unread_columns))
        events = {event.row: event for event in self._provenance.events if event.action == "dropped"}
        if not has_ids(dataset) or not events:
            return dataset
        row_ids = SampleRowIds.read(self._provenance.catalog, dataset)
        places = dict(_places(row_ids, np.array(list(events), np.int64)))
        self._dropped = {row: events.pop(row) for row in places}
        if events:
            self._list(f"Invalid, and not drawn: {console.count(len(events), 'row')}.", [*events.values()])
        if places:
            empty = {**dict.fromkeys(dataset.features), "messages": [{"role": "user", "content": ""}]}
            empties = datasets.Dataset.from_list([{**empty, ROW: row} for row in places], dataset.features)
            dataset = datasets.concatenate_datasets([dataset, empties])
        return dataset.select(np.argsort([*range(len(row_ids)), *places.values()], kind="stable"))

    def _infer(self, pipeline: Any, rows: list[Row], /, *args: object, **kwargs: object) -> list[object]:
        """Return a response for each row."""
        engine, ids = pipeline.infer_engine, [row.pop(ROW, None) for row in rows]
        engine.strict = bool(self._args.strict)  # otherwise it returns an error in place of a response
        usable = [row for row, row_id in zip(rows, ids, strict=True) if row_id not in self._dropped]
        with self._session.sharing_reads():  # several questions often follow each other about one video
            answers = iter(engine.infer(usable, *args, **kwargs) if usable else ())
        responses = [self._dropped.get(row_id) or next(answers) for row_id in ids]
        failures = list(map(self._finish, rows, ids, responses))
        return [_NO_ANSWER if failure else response for failure, response in zip(failures, responses, strict=True)]

    def _infer_streamed(self, original: Original, pipeline: Any, row: Row, /, *args: object) -> object:
        """Return a row's answer. It is encoded once before, since a streaming engine hides an error or hangs on it."""
        row_id = row.pop(ROW, None)
        pipeline.template.set_mode(self._args.infer_backend)  # as the engine is about to
        with self._session.sharing_reads():  # so that its videos are still decoded once
            try:
                outcome = self._dropped.get(row_id) or pipeline.template.encode(copy.deepcopy(row))
            except Exception as error:
                outcome = error
            answer = "" if isinstance(outcome, RowEvent | Exception) else original(pipeline, row, *args)
        if failure := self._finish(row, row_id, outcome):
            print(f"No answer for {console.plain(self._provenance.catalog.describe(failure))}")
        return answer

    def _finish(self, row: Row, row_id: int | None, outcome: object) -> RowEvent | None:
        """Return why a row has no answer, if so. ms-swift copies a row's fields into its result, so it is put there."""
        if isinstance(outcome, Exception):
            if self._args.strict or ends_the_run(outcome):
                raise outcome
            outcome = event_of(row_id, "skipped", outcome)
        if row.get("videos"):
            row["videos"] = [_as_given(video) for video in row["videos"]]
        if not isinstance(outcome, RowEvent):
            self._answered += 1
            return None
        place = self._provenance.catalog.place(row_id)
        row.update(error=redact_text(outcome.why), file=place.file, row=place.row)
        if row_id in self._dropped and self._args.metric == "rouge":
            row["labels"] = ""
        self._failed.append(outcome)
        return outcome

    def _sum_up(self, original: Original, pipeline: object, /) -> object:
        """Answer all rows, and then list the bad ones. Fail if they are all bad, or more than `max_bad_rows`."""
        results, world = original(pipeline), self._session.join(self._args.ddp_timeout)
        failed = list(dict.fromkeys(world.all_gather_list(self._failed)))  # ranks that share a model have the same
        answered, limit = sum(world.all_gather_list([self._answered])), self._session.settings.max_bad_rows
        if failed:
            self._list(f"No answer for {console.count(len(failed), 'row')}. Each result has an 'error' field.", failed)
            if not answered:
                raise DataError("No row could be answered. The reasons are above.")
            if limit is not None and (bad := sum(event.bad for event in failed)) > limit:
                raise DataError(f"{console.count(bad, 'row')} cannot be used, and max_bad_rows is {limit:,}.")
        return results

    def _list(self, title: str, events: list[RowEvent]) -> None:
        console.say(title, *(f"  {self._provenance.catalog.describe(event)}" for event in events[:_LISTED]))


def _places(chosen: SampleRowIds, dropped: Ids) -> Iterator[tuple[int, float]]:
    """Yield the dropped rows that belong among the `chosen`, each with its position there.

    A split or a sample is drawn without them. So each goes with the next usable row of its file, or else with the last.
    That gives the split its share of them: all of them would make a metric far too low.
    """
    positions = {row: at for at, row in enumerate(chosen.ids.tolist())}
    for rows in map(chosen.catalog.ids_of, range(len(chosen.catalog.sources))):
        usable = np.setdiff1d(rows, dropped)
        for row in np.setdiff1d(rows, usable).tolist() if len(usable) else ():
            neighbour = usable[min(np.searchsorted(usable, row), len(usable) - 1)]
            if neighbour in positions:
                yield row, positions[neighbour] + (0.5 if neighbour < row else -0.5)


def _as_given(video: Any) -> object:
    """Return a video's name for a result, in place of a text that only trainfeed understands."""
    return arrow_refs.shown(video) if arrow_refs.is_reference(video) else video_names.restore_frames(video)

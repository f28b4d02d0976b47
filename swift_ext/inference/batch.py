"""Gives each row of a data set one result in `swift infer`. Stock drops some bad rows, and stops at the others."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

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
from trainfeed.rows.row_ids import ROW, SampleRowIds, has_ids
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original
from trainfeed.runtime.redaction import redact_text
from trainfeed.video.sources import arrow_refs

if TYPE_CHECKING:
    from datasets import Dataset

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
        # Training's own hooks drop the same rows as in training, so `split_dataset_ratio` holds out the same ones.
        session.patch_loading(SwiftDatasetHooks(session, self._provenance, self._args.ddp_timeout))
        session.patches.wrap(pipeline, "_prepare_val_dataset", self._load)
        if not self._args.stream:
            # Stock has no such method, and passes the name on to the engine.
            session.patches.set(pipeline, "infer", lambda *args, **kwargs: self._infer(*args, **kwargs))
            session.patches.wrap(pipeline, "infer_dataset", self._sum_up)

    def _load(self, original: Original, pipeline: object, /) -> "Dataset":
        """Return the rows to answer. If they are whole files, each row that loading dropped gets its place back."""
        dataset, catalog = original(pipeline), self._provenance.catalog
        console.say(*map(str, self._session.framework.unread_columns))
        if not has_ids(dataset):
            return dataset
        ids, bare = SampleRowIds.read(catalog, dataset).ids, dataset.remove_columns(ROW)
        events = [event for event in self._provenance.events if event.action == "dropped"]
        self._dropped = {event.row: event for event in events if event.row is not None}
        dropped = np.setdiff1d(np.array(list(self._dropped), np.int64), ids)
        if not len(dropped):
            return bare if self._args.stream else dataset
        if self._args.stream or len(np.union1d(ids, dropped)) < sum(source.rows for source in catalog.sources):
            self._list(f"Left out while the data was loaded: {console.count(len(dropped), 'row')}.", events)
            return bare if self._args.stream else dataset
        places = np.searchsorted(ids, dropped) if np.all(np.diff(ids) >= 0) else len(ids)
        # A copy of the first row holds each place, since it has the right types. `_infer` empties it.
        return bare.select(np.insert(np.arange(len(ids)), places, 0)).add_column(ROW, np.insert(ids, places, dropped))

    def _infer(self, pipeline: Any, rows: list[Row], /, *args: object, **kwargs: object) -> list[object]:
        """Return a response for each row. ms-swift copies a row's fields into its result, so errors are put there."""
        engine, ids = pipeline.infer_engine, [row.pop(ROW, None) for row in rows]
        engine.strict = bool(self._args.strict)  # otherwise it returns an error in place of a response
        usable = [row for row, row_id in zip(rows, ids, strict=True) if row_id not in self._dropped]
        with self._session.sharing_reads():  # several questions often follow each other about one video
            answers = iter(engine.infer(usable, *args, **kwargs) if usable else ())
        responses = []
        for row, row_id in zip(rows, ids, strict=True):
            response = self._dropped.get(row_id) or next(answers)
            if row_id in self._dropped:
                row.update(dict.fromkeys(row), messages=[], labels="" if self._args.metric == "rouge" else None)
            elif isinstance(response, Exception):
                if ends_the_run(response):
                    raise response
                response = event_of(row_id, "skipped", response)
            if isinstance(response, RowEvent):
                place = self._provenance.catalog.place(row_id)
                row.update(error=redact_text(response.why), file=place.file, row=place.row)
                self._failed.append(response)
            if row.get("videos"):
                row["videos"] = [_as_given(video) for video in row["videos"]]
            self._answered += not isinstance(response, RowEvent)
            responses.append(_NO_ANSWER if isinstance(response, RowEvent) else response)
        return responses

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


def _as_given(video: Any) -> object:
    """Return a video's name for a result, in place of a text that only trainfeed understands."""
    return arrow_refs.shown(video) if arrow_refs.is_reference(video) else video_names.restore_frames(video)

"""Follows each row from its file to the dataset that the trainer gets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from swift_ext.data.columns import leaves_videos_alone, video_columns
from swift_ext.data.preprocessing import Preprocessing
from swift_ext.data.streamed_packs import PackedStream, TracingTemplate
from swift_ext.modules import swift_module
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import media_columns
from trainfeed.rows.data_files import DataSource, named_if_unreadable
from trainfeed.rows.events import OVER_LENGTH, RowEvent
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.preprocessing.row_map import Row, RowFailure
from trainfeed.rows.preprocessing.streamed import Stream, StreamPosition, last_map
from trainfeed.rows.preprocessing.traced_map import Mapper, TracedMap
from trainfeed.rows.row_ids import ROW, column, has_ids, is_stream
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from swift.dataset import RowPreprocessor
    from swift.pipelines.train.sft import SwiftSft
    from swift.template import Template

    Rows: TypeAlias = Dataset | IterableDataset


def _first_sample(stream: Stream) -> Iterator[Row | list[Row]]:
    """Yield the stream's first sample without decoding it, since a resumed run has trained it already."""
    try:
        first = next(stream.samples(StreamPosition(), counts_only=True), None)
    except RowFailure:
        first = None
    yield first.sample if first else {"input_ids": []}


class SwiftDatasetHooks:
    """Patches ms-swift's data loading, to give each row an id and record the rows that are dropped or cut."""

    def __init__(self, session: ReadingSession, provenance: Provenance, timeout_s: float) -> None:
        """Keep the arguments. `timeout_s` is how long a rank waits for the others."""
        self._session, self._timeout_s = session, timeout_s
        self._provenance = provenance
        self._loading: str | None = None
        self._has_numbered = False

    def _with_ids(self, dataset: "Rows") -> "Rows":
        if self._loading and is_stream(dataset) and not self._has_numbered:
            self._has_numbered = True  # only before the first map, which may drop rows
            return self._provenance.add_stream_ids(dataset, self._loading)
        if self._loading is None or has_ids(dataset) or not hasattr(dataset, "__len__"):
            return dataset
        return self._provenance.add_ids(dataset, DataSource(self._loading, len(dataset)))

    def _without_bytes(self, dataset: "Rows", names: list[str]) -> "Rows":
        if self._loading is None:
            return dataset
        columns = [column for column in dataset.features or () if column.lower() in names]
        return media_columns.without_bytes(self._session, dataset, columns, self._loading)

    def load(self, original: Original, /, *args: object, **kwargs: object) -> "Rows":
        """Load a dataset, with a column of row ids, and with text in place of video bytes."""
        self._loading = next(value for value in args if isinstance(value, str))
        self._has_numbered = False
        try:
            with named_if_unreadable(self._loading):
                return self._without_bytes(self._with_ids(original(*args, **kwargs)), video_columns())
        finally:
            self._loading = None

    def map(self, original: Original, preprocessor: "RowPreprocessor", /, dataset: "Rows", **kwargs: Any) -> "Rows":
        """Run a preprocessor through our row map, which records each row that is dropped or cut."""
        if leaves_videos_alone(preprocessor):  # otherwise `load` handles the bytes in its output
            dataset = self._without_bytes(dataset, video_columns(preprocessor))
        dataset = self._with_ids(dataset)
        row_map = Preprocessing(self._session, self._provenance.event_queue, preprocessor, kwargs.get("strict", False))
        if hasattr(dataset, "__len__") and not has_ids(dataset):  # not the run's data
            return original(preprocessor, dataset, **kwargs)
        if type(preprocessor).batched_preprocess is not swift_module("preprocessor").RowPreprocessor.batched_preprocess:
            if is_stream(dataset):  # it would not pass the ids on
                return original(preprocessor, dataset.remove_columns(ROW), **kwargs)
            return self._after_whole_batches(original(preprocessor, dataset, **kwargs), dataset)

        def mapped(ignore_cache: bool) -> "Rows":
            options = {**kwargs, "load_from_cache_file": False} if ignore_cache else kwargs
            with patching.replaced(preprocessor, "batched_preprocess", row_map):
                return original(preprocessor, dataset, **options)

        if is_stream(dataset):
            return self._map_stream(row_map, mapped)

        def any_rank(is_stale: bool) -> bool:
            return any(self._session.join(self._timeout_s).all_gather_list([is_stale]))

        count, measures = kwargs.get("num_proc"), row_map.only_measures
        traced = TracedMap(self._session, row_map, self._provenance, count, "dataset_num_proc", measures, any_rank)
        return traced.run(dataset, mapped)

    def _map_stream(self, row_map: Preprocessing, mapped: Mapper) -> "IterableDataset":
        if not isinstance(row_map.preprocessor, swift_module("dataset_utils").EncodePreprocessor):
            row_map.streams = True
            return mapped(False)
        # A row at a time, so that no video is decoded before its batch is due.
        with last_map(row_map, self._provenance.event_queue, chunk=1) as found:
            result = mapped(False)
        self._provenance.remember_stream(result, found[0])
        return result

    def pack_stream(self, original: Original, /, template: "Template", dataset: "Rows", **kwargs: object) -> object:
        """Build ms-swift's stream packer with a template that follows each row."""
        tracing = TracingTemplate(self._session, template, bool(kwargs.get("strict")))
        packer = original(tracing, dataset.remove_columns(ROW), **kwargs)
        self._provenance.remember_stream(packer, PackedStream(dataset, self._provenance.event_queue, packer))
        return packer

    def encode(self, original: Original, pipeline: "SwiftSft", /, train: Any, validation: Any, **kwargs: Any) -> object:
        """Record which rows are for training and which for evaluation, and then encode them."""
        self._provenance.assign(train, training=True)
        self._provenance.assign(validation, training=False)
        return original(pipeline, train, validation, **kwargs)

    def post_process(self, original: Original, pipeline: "SwiftSft", /, datasets: "list[Rows | None]") -> object:
        """Remove the id column first, except from a stream, which keeps its ids until it is encoded."""
        return original(pipeline, datasets if pipeline.args.streaming else self.without_ids(datasets))

    def _after_whole_batches(self, result: "Rows", dataset: "Rows") -> "Rows":
        """Add ids after a preprocessor that works across rows, as KTO's does, and so cannot get one row at a time."""
        if not has_ids(dataset) or has_ids(result):
            return result
        if len(result) == len(dataset):
            return result.add_column(ROW, column(dataset, ROW).to_numpy())
        return self._provenance.add_ids(result, DataSource("a custom preprocessor's output", len(result)))

    def select(self, original: Original, /, *args: object) -> "Rows":
        """Record the rows of a cached dataset that ms-swift drops for their length."""
        kept, full = original(*args), next(value for value in args if has_ids(value))
        dropped = np.setdiff1d(column(full, ROW).to_numpy(), column(kept, ROW).to_numpy())
        self._provenance.events += [RowEvent(row, "dropped", OVER_LENGTH) for row in dropped.tolist()]
        return kept

    def save_without_ids(self, original: Original, pipeline: "SwiftSft", /, dataset: "Rows") -> "Rows":
        return original(pipeline, dataset.remove_columns(ROW) if has_ids(dataset) else dataset)

    def without_ids(self, datasets: "list[Rows | None]") -> "list[Rows | None]":
        return [self._provenance.take_ids(dataset, training=at == 0) for at, dataset in enumerate(datasets)]

    def show(self, original: Original, pipeline: "SwiftSft", /, train: "Rows", *rest: object) -> None:
        """Print the example row without decoding it. If it is bad, training reports it, with the true cause."""
        stream = self._provenance.stream_of(train)
        lazy = next((d for d in (train, getattr(train, "dataset", None)) if hasattr(d, "traceback_limit")), None)
        with recording.record("count"):
            if stream or lazy is None:
                original(pipeline, _first_sample(stream) if stream else train, *rest)
                return
            try:
                with patching.replaced(lazy, "traceback_limit", 0):
                    original(pipeline, train, *rest)
            except ValueError as error:
                if packages.raised_in(error).f_locals.get("self") is not lazy:  # it did not just run out of tries
                    raise

"""Keeps what is known about a run's rows before the trainer gets them: their ids, and what preprocessing did.

It also hashes their content, so that a resume finds them again in a data file that was edited.
"""

import base64
import dataclasses
import hashlib
import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainfeed.rows.data_files import DataSource
from trainfeed.rows.events import HELD_OUT, LEFT_OUT, OVERSAMPLED, EventQueue, RowEvent
from trainfeed.rows.media_columns import columns_with_bytes
from trainfeed.rows.preprocessing.streamed import Stream, TracedStream
from trainfeed.rows.row_ids import ROW, ROW_BITS, Ids, RowCatalog, SampleRowIds, has_ids, is_stream
from trainfeed.rows.totals import PreprocessingSummary
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.video.sources import arrow_refs, fragments

if TYPE_CHECKING:
    import datasets
    import pyarrow

Hashes = Ids  # 64 bits for each row. They are stored in checkpoints, so `hash_row` must not change.
_NOT_HASHED = 0
_HASHED_AT_ONCE = 256
_MEDIA_BYTES = 1 << 16  # of media inside a table; reading all of them would take as long as an epoch
_ROWS, _ROWS_WITH_BYTES = 1000, 8  # rows of a stream that are numbered at once, and so are in memory together


def hash_row(row: dict[str, object]) -> int:
    """Return a 64-bit hash of a row's content."""
    text = json.dumps(_normalized(row), sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _normalized(value: object) -> object:
    """Remove what depends on a row's neighbours. They can add a null field to it, or turn an integer into a float."""
    if isinstance(value, dict):
        return {name: _normalized(each) for name, each in value.items() if each is not None and name != ROW}
    if isinstance(value, list):
        return [each if type(each) is int else _normalized(each) for each in value]
    if isinstance(value, str) and arrow_refs.is_reference(value):  # its text says where the bytes are
        reference, fragment = fragments.split(value)
        with arrow_refs.resolved(reference).open() as file:
            start = _normalized(file.read(_MEDIA_BYTES))
        return [start, fragment] if fragment else start
    if isinstance(value, bytes):
        return hashlib.blake2b(value[:_MEDIA_BYTES]).hexdigest()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def encode_hashes(hashes: Hashes) -> str:
    """Return the hashes as base64 text. `decode_hashes` reads it back."""
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def decode_hashes(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text), "<i8").astype(np.int64)


class RowHashes:
    """Holds the hashes of a run's rows. Each is computed when first needed, so the start of a run does not wait."""

    def __init__(self) -> None:
        self._tables: dict[int, datasets.Dataset] = {}  # by the number of the source
        self._hashes: dict[int, Hashes] = {}

    def add(self, source: int, dataset: object) -> None:
        """Remember a source's rows as they were loaded. Only a table can be read without running the user's code."""
        if hasattr(dataset, "with_format"):
            self._tables[source] = dataset.with_format("arrow")
            self._hashes[source] = np.full(len(self._tables[source]), _NOT_HASHED, np.int64)

    def covers(self, source: int) -> bool:
        """Return whether the rows of this source can be hashed."""
        return source in self._hashes

    def loaded_row(self, source: int, index: int) -> object:
        """Return one row of a source, as it was loaded."""
        return self._tables[source][index].to_pylist()[0]

    def of(self, source: int, rows: Ids, world: World) -> Hashes:
        """Return the hashes of some rows of a source. All ranks must call this, since they share the work."""
        own = np.array_split(rows, world.size)[world.rank]
        hashes = np.concatenate(world.all_gather_list([world.run_and_share_errors(lambda: self._look_up(source, own))]))
        self._hashes[source][rows] = hashes
        return hashes

    def _look_up(self, source: int, rows: Ids) -> Hashes:
        hashes = self._hashes[source]
        missing = np.unique(rows[hashes[rows] == _NOT_HASHED])
        for start in range(0, len(missing), _HASHED_AT_ONCE):
            some = missing[start : start + _HASHED_AT_ONCE]
            hashes[some] = [hash_row(row) for row in self._tables[source][some.tolist()].to_pylist()]
        return hashes[rows]

    def state_dict(self) -> dict[str, str]:
        """Return all hashes, to store beside tokens that a later run loads without the data files."""
        complete = {source: self._look_up(source, np.arange(len(hashes))) for source, hashes in self._hashes.items()}
        return {str(source): encode_hashes(hashes) for source, hashes in complete.items()}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._tables, self._hashes = {}, {int(source): decode_hashes(text) for source, text in state.items()}


class _KnownDataset(NamedTuple):
    dataset: object
    row_ids: SampleRowIds
    is_for_training: bool


@dataclass
class Provenance:
    """Adds row ids to datasets as they load, removes them before training, and remembers each sample's rows."""

    catalog: RowCatalog = field(default_factory=RowCatalog)
    events: list[RowEvent] = field(default_factory=list)
    spread: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # rows that became several samples
    video_seconds: list[NDArray[np.float32]] = field(default_factory=list)
    event_queue: EventQueue = field(default_factory=EventQueue)
    hashes: RowHashes = field(default_factory=RowHashes)
    # The rows that evaluation was given, and the sources that training was given, before a map dropped any rows.
    evaluation_rows: Ids = field(default_factory=lambda: np.empty(0, np.int64))
    _training_sources: set[int] = field(default_factory=set)
    _known: list[_KnownDataset] = field(default_factory=list)
    _streams: list[tuple[object, Stream]] = field(default_factory=list)  # with the dataset that the trainer is given

    def add_ids(self, dataset: "datasets.Dataset", source: DataSource) -> "datasets.Dataset":
        """Return the dataset with a column of row ids."""
        return dataset.add_column(ROW, self._add_source(dataset, source))

    def _add_source(self, dataset: object, source: DataSource) -> Ids:
        self.hashes.add(len(self.catalog.sources), dataset)
        return self.catalog.add(source)

    def assign(self, dataset: object, training: bool) -> None:
        """Record which kind of split these rows belong to. Call it before the map that may drop some of them."""
        if not has_ids(dataset):
            return
        ids = SampleRowIds.read(self.catalog, dataset).ids
        if training:
            self._training_sources |= _sources_of(ids)
        else:
            self.evaluation_rows = _joined([self.evaluation_rows, ids])

    def add_stream_ids(self, stream: "datasets.IterableDataset", name: str) -> "datasets.IterableDataset":
        """Add row ids to a stream of one shard. Only there is a row's position the same as in its source."""
        return numbered(stream, self.catalog.add_stream(name)) if stream.n_shards == 1 else stream

    def remember_stream(self, dataset: object, stream: Stream) -> None:
        self._streams.append((dataset, stream))

    def stream_of(self, dataset: object) -> Stream | None:
        """Return the `Stream` that was remembered for this dataset, or None."""
        return next((stream for known, stream in self._streams if known is dataset), None)

    def take_ids(self, dataset: "datasets.Dataset", training: bool) -> "datasets.Dataset":
        """Return the dataset without its column of row ids, and remember the ids here."""
        if is_stream(dataset) and self.stream_of(dataset) is None:
            bare = dataset.remove_columns(ROW)
            self.remember_stream(bare, TracedStream(dataset, self.event_queue))
            return bare
        if not has_ids(dataset):
            return dataset
        bare = dataset.remove_columns(ROW)
        self.remember(bare, SampleRowIds.read(self.catalog, dataset), training)
        return bare

    def remember(self, dataset: object, row_ids: SampleRowIds, training: bool) -> None:
        """Store the row ids of a dataset that has no column of ids."""
        self._known.append(_KnownDataset(dataset, row_ids, training))

    def knows(self, dataset: object) -> bool:
        """Return whether row ids or a stream were remembered for this dataset."""
        return any(known.dataset is dataset for known in self._known) or self.stream_of(dataset) is not None

    def record_spread(self, before: SampleRowIds, after: SampleRowIds) -> None:
        """Record the rows that a map has split into several samples, so that they do not count as repeated."""
        rows_before, times_before = np.unique(before.ids, return_counts=True)
        rows, times = np.unique(after.ids, return_counts=True)
        self.spread = np.union1d(self.spread, rows[times > times_before[np.searchsorted(rows_before, rows)]])

    def row_ids_of(self, dataset: "datasets.Dataset", training: bool) -> SampleRowIds:
        """Return a dataset's row ids. If trainfeed did not see it load, its rows are named by their position in it."""
        for known in self._known:
            if known.dataset is dataset:
                return known.row_ids
        source = DataSource("train_dataset" if training else "eval_dataset", len(dataset))
        row_ids = SampleRowIds(self.catalog, self._add_source(dataset, source))
        self.remember(dataset, row_ids, training)
        return row_ids

    def summarize(self, split: SampleRowIds) -> PreprocessingSummary:
        """Return a summary of what preprocessing did to the rows of one split."""
        kept, times = np.unique(split.ids, return_counts=True)
        in_files, held_out = self._rows_of(split)
        absent = np.setdiff1d(in_files, kept, assume_unique=True)
        is_held = np.isin(absent, held_out)
        own = np.union1d(kept, absent[~is_held])

        events = list(dict.fromkeys(self.events))
        is_own = np.isin([-1 if event.row is None else event.row for event in events], np.append(own, -1))
        events = list(itertools.compress(events, is_own))
        reasons = {event.row: event.reason for event in events if event.action == "dropped" and event.row is not None}
        has_event = np.isin(absent, list(reasons))
        by_event = Counter(reasons[row] for row in absent[has_event].tolist())
        asked_for = {HELD_OUT: absent[is_held], LEFT_OUT: absent[~is_held & ~has_event]}

        is_repeated = (times > 1) & ~np.isin(kept, self.spread)
        for row, number in zip(kept[is_repeated].tolist(), times[is_repeated].tolist(), strict=True):
            events.append(RowEvent(row, "repeated", OVERSAMPLED, f"{number} times an epoch"))
        repeats = int((times[is_repeated] - 1).sum())
        pieces = len(split.ids) - len(kept) - repeats
        return PreprocessingSummary(in_files, len(kept), events, dict(by_event), asked_for, repeats, pieces)

    def _rows_of(self, split: SampleRowIds) -> tuple[Ids, Ids]:
        """Return the rows that a split has in its files, and those of them that evaluation takes from training."""
        evaluations = [known.row_ids for known in self._known if not known.is_for_training]
        held_out = np.unique(_joined([self.evaluation_rows, *(row_ids.ids for row_ids in evaluations)]))
        others = _sources_of(_joined([known.row_ids.ids for known in self._known if known.row_ids is not split]))
        if not any(row_ids is split for row_ids in evaluations):
            foreign = (others | _sources_of(held_out)) - _sources_of(split.ids) - self._training_sources
            sources = set(range(len(self.catalog.sources))) - foreign
            return _joined([self.catalog.ids_of(number) for number in sorted(sources)]), held_out

        trained = _sources_of(_joined([known.row_ids.ids for known in self._known if known.is_for_training]))
        shared = trained | self._training_sources
        # A file that has lost all its rows belongs to the evaluation set that it was merged into.
        sources = _sources_of(split.ids) | (_sources_of(held_out) - (others - shared))
        parts = [
            held_out[held_out >> ROW_BITS == number] if number in shared else self.catalog.ids_of(number)
            for number in sorted(sources)
        ]
        return _joined(parts), _joined([])

    def state_dict(self) -> Record:
        return {
            "sources": [dataclasses.asdict(source) for source in self.catalog.sources],
            "notes": [dataclasses.asdict(event) for event in self.events],
            "row_hashes": self.hashes.state_dict(),
            "evaluation_rows": self.evaluation_rows.tolist(),
            "training_sources": sorted(self._training_sources),
        }

    def load_state_dict(self, state: Record) -> None:
        self.catalog.sources[:] = [DataSource(**source) for source in state["sources"]]
        self.events[:] = [RowEvent(**event) for event in state["notes"]]
        self.hashes.load_state_dict(state["row_hashes"])
        self.evaluation_rows = np.array(state["evaluation_rows"], np.int64)
        self._training_sources = set(state["training_sources"])


def _sources_of(ids: Ids) -> set[int]:
    return set(np.unique(ids >> ROW_BITS).tolist())


def _joined(parts: list[Ids]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *parts])


def numbered(stream: "datasets.IterableDataset", first: int) -> "datasets.IterableDataset":
    """Add row ids to a stream, from `first` on. It must have one shard, since `datasets` counts in each worker."""
    import datasets

    stream = stream._resolve_features()
    features = datasets.Features({**stream.features, ROW: datasets.Value("int64")})
    # As tables, so that no value is decoded or converted on the way.
    tables = stream.with_format("arrow")
    size = _ROWS_WITH_BYTES if columns_with_bytes(stream) else _ROWS
    tables = tables.map(_with_ids, batched=True, batch_size=size, with_indices=True, fn_kwargs={"first": first})
    # Given to the map, the features would stop later maps from getting decoded values.
    return tables.with_format(None).cast(features)


def _with_ids(table: "pyarrow.Table", indices: list[int], first: int) -> "pyarrow.Table":
    import pyarrow as pa

    return table.append_column(ROW, pa.array([first + index for index in indices], pa.int64()))

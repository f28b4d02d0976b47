"""What is known of a run's rows before the trainer gets them: their ids, and what preprocessing did."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainfeed.rows.account import Account
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.notes import HELD_OUT, LEFT_OUT, OVERSAMPLED, Note
from trainfeed.rows.origins import ROW, ROW_BITS, Catalog, Ids, Origins, has_ids, is_stream
from trainfeed.rows.outbox import Outbox
from trainfeed.rows.streamed import Stream, TracedStream
from trainfeed.rows.traces import numbered
from trainfeed.runtime.json_files import Record

if TYPE_CHECKING:
    import datasets


class _Known(NamedTuple):
    dataset: object
    origins: Origins
    is_for_training: bool


@dataclass
class Provenance:
    catalog: Catalog = field(default_factory=Catalog)
    notes: list[Note] = field(default_factory=list)
    spread: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # rows that became several samples
    video_seconds: list[NDArray[np.float32]] = field(default_factory=list)
    outbox: Outbox = field(default_factory=Outbox)
    _known: list[_Known] = field(default_factory=list)
    _streams: list[tuple[object, Stream]] = field(default_factory=list)  # with the dataset that the trainer is given

    def tag(self, dataset: "datasets.Dataset", source: DataSource) -> "datasets.Dataset":
        """Give each row its id."""
        return dataset.add_column(ROW, self.catalog.add(source))

    def tag_stream(self, stream: "datasets.IterableDataset", name: str) -> "datasets.IterableDataset":
        """Give each row its id, if its place in the stream is its place in the source."""
        return numbered(stream, self.catalog.add_stream(name)) if stream.n_shards == 1 else stream

    def remember_stream(self, dataset: object, stream: Stream) -> None:
        self._streams.append((dataset, stream))

    def stream_of(self, dataset: object) -> Stream | None:
        return next((stream for known, stream in self._streams if known is dataset), None)

    def untag(self, dataset: "datasets.Dataset", training: bool) -> "datasets.Dataset":
        """Move the ids from the dataset to here."""
        if is_stream(dataset) and self.stream_of(dataset) is None:
            bare = dataset.remove_columns(ROW)
            self.remember_stream(bare, TracedStream(dataset, self.outbox))
            return bare
        if not has_ids(dataset):
            return dataset
        bare = dataset.remove_columns(ROW)
        self.remember(bare, Origins.read(self.catalog, dataset), training)
        return bare

    def remember(self, dataset: object, origins: Origins, training: bool) -> None:
        self._known.append(_Known(dataset, origins, training))

    def knows(self, dataset: object) -> bool:
        return any(known.dataset is dataset for known in self._known) or self.stream_of(dataset) is not None

    def note_spread(self, before: Origins, after: Origins) -> None:
        """A row that a map splits into several samples is not thereby repeated."""
        rows_before, times_before = np.unique(before.ids, return_counts=True)
        rows, times = np.unique(after.ids, return_counts=True)
        self.spread = np.union1d(self.spread, rows[times > times_before[np.searchsorted(rows_before, rows)]])

    def origins(self, dataset: "datasets.Dataset", training: bool) -> Origins:
        """For a dataset of unknown making, rows are named by their place in it."""
        for known in self._known:
            if known.dataset is dataset:
                return known.origins
        source = DataSource("train_dataset" if training else "eval_dataset", len(dataset))
        origins = Origins(self.catalog, self.catalog.add(source))
        self.remember(dataset, origins, training)
        return origins

    def account(self, train: Origins) -> Account:
        kept, times = np.unique(train.ids, return_counts=True)
        own_sources = self._own_sources(train)
        in_files = _joined([self.catalog.ids_of(number) for number in own_sources])
        absent = np.setdiff1d(in_files, kept, assume_unique=True)

        notes = list(dict.fromkeys(self.notes))
        reasons = {note.row: note.reason for note in notes if note.action == "dropped" and note.row is not None}
        has_note = np.isin(absent, list(reasons))
        by_note = Counter(reasons[row] for row in absent[has_note].tolist())
        unnoted = absent[~has_note]
        is_held = np.isin(unnoted, _joined([known.origins.ids for known in self._known if not known.is_for_training]))
        asked_for = {HELD_OUT: unnoted[is_held], LEFT_OUT: unnoted[~is_held]}

        is_repeated = (times > 1) & ~np.isin(kept, self.spread)
        for row, number in zip(kept[is_repeated].tolist(), times[is_repeated].tolist(), strict=True):
            notes.append(Note(row, "repeated", OVERSAMPLED, f"{number} times an epoch"))
        repeats = int((times[is_repeated] - 1).sum())
        pieces = len(train.ids) - len(kept) - repeats
        return Account(len(in_files), len(kept), notes, dict(by_note), asked_for, repeats, pieces)

    def _own_sources(self, train: Origins) -> list[int]:
        """All but those that only other datasets draw from, such as a file for evaluation."""
        others = _joined([known.origins.ids for known in self._known if known.origins is not train])
        foreign = np.setdiff1d(others >> ROW_BITS, train.ids >> ROW_BITS).tolist()
        return [number for number in range(len(self.catalog.sources)) if number not in foreign]

    def state_dict(self) -> Record:
        return {
            "sources": [dataclasses.asdict(source) for source in self.catalog.sources],
            "notes": [dataclasses.asdict(note) for note in self.notes],
        }

    def load_state_dict(self, state: Record) -> None:
        self.catalog.sources[:] = [DataSource(**source) for source in state["sources"]]
        self.notes[:] = [Note(**note) for note in state["notes"]]


def _joined(parts: list[Ids]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *parts])

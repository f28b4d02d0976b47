"""Which row of which file each sample came from, and what preprocessing did to the others.

Rows carry an id in an extra column through every map, shuffle and split. It is removed before training.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainfeed.schedule.files import DataSource
from trainfeed.schedule.notes import Note

Ids = NDArray[np.int64]

ROW = "trainfeed_row"  # an id, or a list of them once rows are packed
_ROW_BITS = 40  # an id is its source's number above these bits, and its row's below
LEFT_OUT = "left out by a sample limit or by mixing datasets"
HELD_OUT = "held out for evaluation"
OVERSAMPLED = "repeated by a sample count or by mixing datasets"


def column(dataset: Any, name: str) -> Any:
    """As an Arrow array, in the dataset's current order."""
    values = dataset.data.column(name)
    indices = getattr(dataset, "_indices", None)
    return values if indices is None else values.take(indices.column(0))


def has_ids(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and ROW in (getattr(dataset, "column_names", None) or ())


@dataclass
class Origins:
    """The rows in each sample of one dataset."""

    sources: list[DataSource]
    ids: Ids
    starts: Ids | None = None  # with packing, sample i has ids[starts[i] : starts[i + 1]]

    @classmethod
    def read(cls, sources: list[DataSource], dataset: Any) -> "Origins":
        import pyarrow as pa
        import pyarrow.compute as pc

        values = column(dataset, ROW)
        if not pa.types.is_list(values.type):
            return cls(sources, values.to_numpy().astype(np.int64))
        ids, lengths = pc.list_flatten(values).to_numpy().astype(np.int64), pc.list_value_length(values).to_numpy()
        return cls(sources, ids, None if np.all(lengths == 1) else np.concatenate([[0], np.cumsum(lengths)]))

    def of(self, position: int) -> list[int]:
        start, stop = (position, position + 1) if self.starts is None else self.starts[position : position + 2]
        rows: list[int] = self.ids[start:stop].tolist()
        return rows

    def place(self, row: int | None) -> dict[str, Any]:
        if row is None:
            return {"file": None, "row": None}
        return self.sources[row >> _ROW_BITS].place(row & ((1 << _ROW_BITS) - 1))

    def name(self, row: int | None) -> str:
        place = self.place(row)
        line = f" (line {place['line']})" if place.get("line", place["row"]) != place["row"] else ""
        return "a streamed row" if row is None else f"row {place['row']}{line} of {place['file']!r}"


@dataclass
class Account:
    """Where the rows of the training files went before the first step."""

    in_files: int
    kept: int
    removed: dict[str, int]
    notes: list[Note]
    left_out: Ids
    repeats: int

    def left_out_runs(self) -> Iterator[tuple[int, int]]:
        """As first and last ids: `max_samples` can leave out millions of rows."""
        for run in np.split(self.left_out, np.flatnonzero(np.diff(self.left_out) != 1) + 1):
            if len(run):
                yield int(run[0]), int(run[-1])


@dataclass
class Provenance:
    sources: list[DataSource] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    spread: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # rows that became several samples
    video_seconds: list[NDArray[np.float32]] = field(default_factory=list)
    _datasets: list[tuple[Any, Origins, bool]] = field(default_factory=list)

    def new_ids(self, source: DataSource, rows: Ids | None = None) -> Ids:
        self.sources.append(source)
        return (len(self.sources) - 1 << _ROW_BITS) + (np.arange(source.rows) if rows is None else rows)

    def tag(self, dataset: Any, source: DataSource, rows: Ids | None = None) -> Any:
        return dataset.add_column(ROW, self.new_ids(source, rows))

    def untag(self, dataset: Any, training: bool) -> Any:
        if not has_ids(dataset):
            return dataset
        bare = dataset.remove_columns(ROW)
        self.remember(bare, Origins.read(self.sources, dataset), training)
        return bare

    def remember(self, dataset: Any, origins: Origins, training: bool) -> None:
        self._datasets.append((dataset, origins, training))

    def note_spread(self, before: Origins, after: Origins) -> None:
        """A row that a map splits into several samples is not thereby repeated."""
        (rows, times), (now, times_now) = (np.unique(o.ids, return_counts=True) for o in (before, after))
        self.spread = np.union1d(self.spread, now[times_now > times[np.searchsorted(rows, now)]])

    def origins(self, dataset: Any, training: bool) -> Origins:
        """For a dataset of unknown making, rows are named by their place in it."""
        for known, origins, _ in self._datasets:
            if known is dataset:
                return origins
        source = DataSource("train_dataset" if training else "eval_dataset", len(dataset))
        origins = Origins(self.sources, self.new_ids(source))
        self.remember(dataset, origins, training)
        return origins

    def account(self, train: Origins) -> Account:
        held_out = np.concatenate([train.ids[:0], *(o.ids for _, o, training in self._datasets if not training)])
        kept, times = np.unique(train.ids, return_counts=True)
        others = np.concatenate([held_out, *(o.ids for _, o, training in self._datasets if o is not train)])
        foreign = set(np.unique(others >> _ROW_BITS).tolist()) - set(np.unique(kept >> _ROW_BITS).tolist())
        own = [(n << _ROW_BITS) + np.arange(source.rows) for n, source in enumerate(self.sources) if n not in foreign]
        absent = np.setdiff1d(np.concatenate([kept[:0], *own]), kept, assume_unique=True)

        notes = list(dict.fromkeys(self.notes))
        reasons = {n.row: n.reason for n in notes if n.action == "dropped" and (n.row or 0) >> _ROW_BITS not in foreign}
        dropped = np.isin(absent, [row for row in reasons if row is not None])
        held = np.isin(absent, held_out) & ~dropped
        removed = Counter(reasons[row] for row in absent[dropped].tolist())
        removed += Counter({HELD_OUT: int(held.sum()), LEFT_OUT: int((~dropped & ~held).sum())})

        repeated = (times > 1) & ~np.isin(kept, self.spread)
        for row, number in zip(kept[repeated].tolist(), times[repeated].tolist(), strict=True):
            notes.append(Note(row, "repeated", OVERSAMPLED, f"{number} times an epoch"))
        repeats = int((times[repeated] - 1).sum())
        return Account(len(kept) + len(absent), len(kept), dict(removed), notes, absent[~dropped & ~held], repeats)

    def as_dict(self) -> dict[str, Any]:
        return {
            "sources": [dataclasses.asdict(source) for source in self.sources],
            "notes": [dataclasses.asdict(note) for note in self.notes],
        }

    def restore(self, stored: dict[str, Any]) -> None:
        self.sources[:] = [DataSource(**source) for source in stored["sources"]]
        self.notes[:] = [Note(**note) for note in stored["notes"]]

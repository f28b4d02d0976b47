"""Gives each row an id, so that every sample can be traced to a row of a file.

Rows carry an id in an extra column through every map, shuffle and split. It is removed before training. A streamed row
may have no id, so it is also known by the start of its text.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainfeed.rows.data_files import DataSource, RowLocation
from trainfeed.rows.events import Action, RowEvent
from trainfeed.video.sources import places

if TYPE_CHECKING:
    import datasets
    import pyarrow

Ids = NDArray[np.int64]
Values = TypeVar("Values", "pyarrow.ChunkedArray", Ids)

ROW = "trainfeed_row"  # an id, or a list of them once rows are packed
ROW_BITS = 40  # an id is its source's number above these bits, and its row's below
_MAX_TEXT = 200  # characters that are quoted from a row
_SHOWN_TOKENS = 32


def column(dataset: "datasets.Dataset", name: str) -> "pyarrow.ChunkedArray":
    """Return a column's values in the dataset's current order."""
    return in_row_order(dataset, dataset.data.column(name))


def in_row_order(dataset: "datasets.Dataset", values: Values) -> Values:
    """Apply a dataset's shuffle or selection to `values`, which has one value for each row of its Arrow table."""
    indices = getattr(dataset, "_indices", None)
    return values if indices is None else values.take(indices.column(0).to_numpy().astype(np.int64))


def is_stream(dataset: object) -> bool:
    """Return whether this is a `datasets.IterableDataset`."""
    return hasattr(dataset, "n_shards") and not hasattr(dataset, "__len__")


def has_ids(dataset: object) -> bool:
    """Return whether this is a map-style dataset with the column of row ids."""
    return hasattr(dataset, "__len__") and ROW in (getattr(dataset, "column_names", None) or ())


@dataclass
class RowCatalog:
    """Lists the sources of a run's rows. It gives out row ids, and turns them back into locations in files."""

    sources: list[DataSource] = field(default_factory=list)

    def add(self, source: DataSource) -> Ids:
        """Add a source, and return the ids of its rows."""
        self.sources.append(source)
        return self.ids_of(len(self.sources) - 1)

    def add_stream(self, name: str) -> int:
        """Add a source of unknown length, and return the id of its first row."""
        self.sources.append(DataSource(name, 0))
        return (len(self.sources) - 1) << ROW_BITS

    def ids_of(self, number: int) -> Ids:
        """Return the ids of all rows of the source with this number."""
        return (number << ROW_BITS) + np.arange(self.sources[number].rows, dtype=np.int64)

    def place(self, row: int | None) -> RowLocation:
        """Return the file, row and line that an id stands for."""
        if row is None:
            return RowLocation(None, None)
        number, within = divmod(row, 1 << ROW_BITS)
        return self.sources[number].place(within)

    def name(self, row: int | None) -> str:
        """Return the location of a row as text, for a message."""
        return str(self.place(row))

    def describe(self, event: RowEvent) -> str:
        """Describe an event for a message: which row, and why."""
        excerpt = f" starting {event.excerpt!r}" if event.excerpt else ""
        return f"{self.name(event.row)}{excerpt}: {event.why}"


@dataclass
class SampleRowIds:
    """Holds the ids of the rows in each sample of one dataset."""

    catalog: RowCatalog
    ids: Ids
    starts: Ids | None = None  # with packing, sample i has ids[starts[i] : starts[i + 1]]

    @classmethod
    def read(cls, catalog: RowCatalog, dataset: "datasets.Dataset") -> "SampleRowIds":
        """Read the ids from a dataset's column of row ids."""
        import pyarrow as pa
        import pyarrow.compute as pc

        values = column(dataset, ROW)
        if not pa.types.is_list(values.type):
            return cls(catalog, values.to_numpy().astype(np.int64))
        ids, lengths = pc.list_flatten(values).to_numpy().astype(np.int64), pc.list_value_length(values).to_numpy()
        return cls(catalog, ids, None if np.all(lengths == 1) else np.concatenate([[0], np.cumsum(lengths)]))

    def __len__(self) -> int:
        return len(self.ids) if self.starts is None else len(self.starts) - 1

    def of(self, position: int) -> list[int]:
        """Return the ids of the rows in the sample at this position."""
        start, stop = (position, position + 1) if self.starts is None else self.starts[position : position + 2]
        rows: list[int] = self.ids[start:stop].tolist()
        return rows

    def positions(self) -> Ids:
        """Return, for each entry of `ids`, the position of the sample that holds it."""
        each = np.arange(len(self), dtype=np.int64)
        return each if self.starts is None else np.repeat(each, np.diff(self.starts))


def start_of(row: Mapping[str, object]) -> str:
    """Return the start of a row's printed form, without media bytes and without the secrets in URLs."""
    return places.without_secrets(str(_without_bytes(row)))[:_MAX_TEXT]


def _without_bytes(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _without_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_bytes(each) for each in value[:_MAX_TEXT]]
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else value


class RowExcerpt(NamedTuple):
    """Identifies a streamed row by its id and the start of its text. Either can be missing."""

    row: int | None
    excerpt: str | None

    @classmethod
    def take(cls, row: dict[str, object]) -> "RowExcerpt":
        """Remove the id from a row, and return the row's excerpt. ms-swift puts a prefix on a stream's column names."""
        ids = [row.pop(name) for name in list(row) if name.endswith(ROW)]
        return cls(ids[0] if ids and isinstance(ids[0], int) else None, _excerpt_of(row))

    @classmethod
    def of_foreign(cls, sample: object) -> "RowExcerpt":
        """Identify a sample with no id by its text or first tokens. The rest may be large, or print as an address."""
        if not isinstance(sample, Mapping):
            return cls(None, None)
        shown = {name: value for name, value in sample.items() if isinstance(value, str) or name == "messages"}
        if not shown and "input_ids" in sample:
            shown = {"input_ids": sample["input_ids"][:_SHOWN_TOKENS]}
        return cls(None, _excerpt_of(shown) if shown else None)

    def event(self, action: Action, reason: str) -> RowEvent:
        """Return a new event for this row."""
        return RowEvent(self.row, action, reason, excerpt=self.excerpt)

    def about(self, event: RowEvent) -> RowEvent:
        """Return a copy of the event that names this row."""
        return dataclasses.replace(event, row=self.row, excerpt=self.excerpt)


def digest(excerpts: Iterable[RowExcerpt]) -> int:
    """Return a checksum that is the same in every process for the same rows in the same order."""
    known = [excerpt.excerpt if excerpt.row is None else excerpt.row for excerpt in excerpts]
    return zlib.crc32(ascii(known).encode())


def _excerpt_of(row: Mapping[str, object]) -> str:
    """Return the start of a streamed row's text, so that the user can search for the row."""
    turns = next((value for name, value in row.items() if name.endswith(("messages", "_prompt"))), None)
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, Mapping) and turn.get("role") != "system":
            return str(turn.get("content"))[:_MAX_TEXT]
    return str(row)[:_MAX_TEXT]

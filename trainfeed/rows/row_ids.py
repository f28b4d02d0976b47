"""Gives each row an id, so that every sample can be traced to a row of a file.

Rows carry an id in an extra column through every map, shuffle and split. It is removed before training.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trainfeed.rows.data_files import DataSource, RowLocation
from trainfeed.rows.events import RowEvent

if TYPE_CHECKING:
    import datasets
    import pyarrow

Ids = NDArray[np.int64]

ROW = "trainfeed_row"  # an id, or a list of them once rows are packed
ROW_BITS = 40  # an id is its source's number above these bits, and its row's below


def column(dataset: "datasets.Dataset", name: str) -> "pyarrow.ChunkedArray":
    """Return a column's values in the dataset's current order."""
    values = dataset.data.column(name)
    indices = getattr(dataset, "_indices", None)
    return values if indices is None else values.take(indices.column(0))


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
        return (number << ROW_BITS) + np.arange(self.sources[number].rows, dtype=np.int64)

    def place(self, row: int | None) -> RowLocation:
        if row is None:
            return RowLocation(None, None)
        number, within = divmod(row, 1 << ROW_BITS)
        return self.sources[number].place(within)

    def name(self, row: int | None) -> str:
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

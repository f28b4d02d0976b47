"""Row ids: which row of which file each sample came from.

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
    """In the dataset's current order."""
    values = dataset.data.column(name)
    indices = getattr(dataset, "_indices", None)
    return values if indices is None else values.take(indices.column(0))


def is_stream(dataset: object) -> bool:
    """Whether it is one of `datasets`."""
    return hasattr(dataset, "n_shards") and not hasattr(dataset, "__len__")


def has_ids(dataset: object) -> bool:
    return hasattr(dataset, "__len__") and ROW in (getattr(dataset, "column_names", None) or ())


@dataclass
class RowCatalog:
    """The sources of a run's rows. It gives out ids, and turns them back into places."""

    sources: list[DataSource] = field(default_factory=list)

    def add(self, source: DataSource) -> Ids:
        self.sources.append(source)
        return self.ids_of(len(self.sources) - 1)

    def add_stream(self, name: str) -> int:
        """Its length is not known. Returns the id of its first row."""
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

    def describe(self, note: RowEvent) -> str:
        excerpt = f" starting {note.excerpt!r}" if note.excerpt else ""
        return f"{self.name(note.row)}{excerpt}: {note.why}"


@dataclass
class SampleRowIds:
    """The rows in each sample of one dataset."""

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
        start, stop = (position, position + 1) if self.starts is None else self.starts[position : position + 2]
        rows: list[int] = self.ids[start:stop].tolist()
        return rows

    def positions(self) -> Ids:
        """The sample of each id."""
        each = np.arange(len(self), dtype=np.int64)
        return each if self.starts is None else np.repeat(each, np.diff(self.starts))

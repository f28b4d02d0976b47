"""Identifies a streamed row by its id, if it has one, and by the start of its text. Also quotes rows in messages."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from trainfeed.rows.columns.video_bytes import columns_with_bytes
from trainfeed.rows.events import Action, RowEvent, excerpt_of
from trainfeed.rows.row_ids import ROW
from trainfeed.video.sources import places

if TYPE_CHECKING:
    import datasets
    import pyarrow


_MAX_TEXT = 200


def start_of(row: Mapping[str, object]) -> str:
    """Return the start of a row's printed form, without media bytes and without the secrets in URLs."""
    return places.scrubbed(str(_without_bytes(row)))[:_MAX_TEXT]


def _without_bytes(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _without_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_bytes(each) for each in value[:_MAX_TEXT]]
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else value


_SHOWN_TOKENS = 32
_ROWS, _ROWS_WITH_BYTES = 1000, 8  # rows that are numbered at once, and so are in memory together


class RowExcerpt(NamedTuple):
    """Identifies a streamed row by its id and the start of its text. Either can be missing."""

    row: int | None
    excerpt: str | None

    @classmethod
    def take(cls, row: dict[str, object]) -> "RowExcerpt":
        """Remove the id from a row, and return the row's excerpt. ms-swift puts a prefix on a stream's column names."""
        ids = [row.pop(name) for name in list(row) if name.endswith(ROW)]
        return cls(ids[0] if ids and isinstance(ids[0], int) else None, excerpt_of(row))

    @classmethod
    def of_foreign(cls, sample: object) -> "RowExcerpt":
        """Identify a sample with no id by its text or first tokens. The rest may be large, or print as an address."""
        if not isinstance(sample, Mapping):
            return cls(None, None)
        shown = {name: value for name, value in sample.items() if isinstance(value, str) or name == "messages"}
        if not shown and "input_ids" in sample:
            shown = {"input_ids": sample["input_ids"][:_SHOWN_TOKENS]}
        return cls(None, excerpt_of(shown) if shown else None)

    def note(self, action: Action, reason: str) -> RowEvent:
        """Return a new event for this row."""
        return RowEvent(self.row, action, reason, excerpt=self.excerpt)

    def about(self, event: RowEvent) -> RowEvent:
        """Return a copy of the event that names this row."""
        return dataclasses.replace(event, row=self.row, excerpt=self.excerpt)


def digest(excerpts: Iterable[RowExcerpt]) -> int:
    """Return a checksum that is the same in every process for the same rows in the same order."""
    known = [excerpt.excerpt if excerpt.row is None else excerpt.row for excerpt in excerpts]
    return zlib.crc32(ascii(known).encode())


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

"""How a streamed row is known: by its id where it has one, and by its start.

A row as a message may quote it.
"""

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
    """As it prints, but with no bytes of media and no secret of a URL."""
    return places.scrubbed(str(_without_bytes(row)))[:_MAX_TEXT]


def _without_bytes(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _without_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_bytes(each) for each in value[:_MAX_TEXT]]
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else value


_SHOWN_TOKENS = 32
_ROWS, _ROWS_WITH_BYTES = 1000, 8  # that are numbered together, and so are in memory together


class RowExcerpt(NamedTuple):
    row: int | None
    excerpt: str | None

    @classmethod
    def take(cls, row: dict[str, object]) -> "RowExcerpt":
        """Move the id out of the row. ms-swift puts a prefix on a stream's column names."""
        ids = [row.pop(name) for name in list(row) if name.endswith(ROW)]
        return cls(ids[0] if ids and isinstance(ids[0], int) else None, excerpt_of(row))

    @classmethod
    def of_foreign(cls, sample: object) -> "RowExcerpt":
        """Its text and first tokens. The rest may be large, or print as an address."""
        if not isinstance(sample, Mapping):
            return cls(None, None)
        shown = {name: value for name, value in sample.items() if isinstance(value, str) or name == "messages"}
        if not shown and "input_ids" in sample:
            shown = {"input_ids": sample["input_ids"][:_SHOWN_TOKENS]}
        return cls(None, excerpt_of(shown) if shown else None)

    def note(self, action: Action, reason: str) -> RowEvent:
        return RowEvent(self.row, action, reason, excerpt=self.excerpt)

    def about(self, note: RowEvent) -> RowEvent:
        return dataclasses.replace(note, row=self.row, excerpt=self.excerpt)


def digest(traces: Iterable[RowExcerpt]) -> int:
    """The same in every process for the same rows in the same order."""
    known = [trace.excerpt if trace.row is None else trace.row for trace in traces]
    return zlib.crc32(ascii(known).encode())


def numbered(stream: "datasets.IterableDataset", first: int) -> "datasets.IterableDataset":
    """With ids from `first`. `datasets` counts in each worker, so the stream must have only one shard."""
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

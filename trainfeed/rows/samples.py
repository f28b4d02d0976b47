"""Presents a dataset to the collator as samples that are made of rows."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainfeed.rows.events import RowEvent
from trainfeed.rows.media_columns import UnreadColumn
from trainfeed.rows.row_errors import event_for_error, is_a_bad_row
from trainfeed.rows.row_ids import SampleRowIds, in_row_order
from trainfeed.runtime.console import count

if TYPE_CHECKING:
    import datasets

_MEDIA = {"images": "images", "videos": "video", "audios": "audio"}  # each column, and what the plan calls it


class Prompt(dict[str, Any]):
    """Holds a row that the trainer will encode itself. `tokens` is its length in a trial of that encoding."""

    tokens = 0


class Samples:
    """Gives access to a dataset's samples, rows and media. Adapters override what their framework hides."""

    packed = False  # a sample is a list of rows of `base`
    has_labels = True  # false where the trainer makes the tokens itself, as it generates

    def __init__(self, dataset: "datasets.Dataset", unread_columns: Sequence[UnreadColumn] = ()) -> None:
        self.dataset = dataset
        self._unread_columns = unread_columns

    @property
    def base(self) -> "datasets.Dataset":
        """Return the dataset that holds the rows, under any lazy encoding or packing."""
        return self.dataset

    def members(self, index: int) -> Sequence[int]:
        """Return the positions in `base` that make up a sample."""
        return (index,)

    def row_ids_of(self, of_base: SampleRowIds) -> SampleRowIds:
        """Return the row ids of each sample, given those of each entry of `base`."""
        if not self.packed:
            return of_base
        packs = [self.rows(index, of_base) for index in range(len(self.dataset))]
        ids = np.array([row for pack in packs for row in pack], np.int64)
        return SampleRowIds(of_base.catalog, ids, np.cumsum([0, *map(len, packs)]))

    def rows(self, index: int, of_base: SampleRowIds) -> list[int]:
        """Return the ids of the rows in the sample at `index`."""
        return [row for position in self.members(index) for row in of_base.of(position)]

    def fetch(self, position: int) -> Any:
        return self.dataset[position]

    @property
    def can_split_packs(self) -> bool:
        """Return whether a sample that holds several rows can be built with only some of them."""
        return self.packed

    @staticmethod
    def keep_rows(sample: Any, places: Sequence[int]) -> Any:
        """Return a pack that was made in preprocessing with only the rows at these places, or None if it cannot."""
        return None

    def event_if_skippable(self, row: int | None, error: Exception) -> RowEvent | None:
        """Return an event if the row may be skipped for this error, or None if the error must end the run."""
        return event_for_error(row, "skipped", error) if is_a_bad_row(error) else None

    @functools.cached_property
    def _media(self) -> "datasets.Dataset":
        """Return the media columns that are not empty, or None if there are none."""
        import pyarrow as pa
        import pyarrow.compute as pc

        def is_used(name: str) -> bool:
            values = self.base.data.column(name)
            with contextlib.suppress(pa.ArrowException):
                return bool(pc.max(pc.list_value_length(values)).as_py())
            return bool(values.null_count < len(values))

        names = [name for name in _MEDIA if name in self.base.column_names and is_used(name)]
        return self.base.select_columns(names).with_format("arrow") if names else None

    @property
    def has_media(self) -> bool:
        return hasattr(self.base, "select_columns") and self._media is not None

    @property
    def has_videos(self) -> bool:
        return self.has_media and "videos" in self._media.column_names

    def describe_media(self, of_base: SampleRowIds) -> list[str]:
        """Return lines for the plan: how many rows have each kind of media, and which columns nothing reads."""
        noun = "row" if of_base.starts is None else "sample"  # once packed, a row's media are its pack's
        names = self._media.column_names if self.has_media else ()
        counts = [f"{count(int(self._is_filled(name).sum()), noun)} with {_MEDIA[name]}" for name in names]
        if not counts and not self._unread_columns:
            return []
        summary = ", ".join(counts) or f"no {noun} has video, images or audio"
        return [summary, *map(str, dict.fromkeys(self._unread_columns))]

    def _is_filled(self, column: str) -> NDArray[np.bool_]:
        """Return, for each row of `base`, whether it has a value in this column."""
        import pyarrow as pa
        import pyarrow.compute as pc

        values = self.base.data.column(column)
        is_list = pa.types.is_list(values.type) or pa.types.is_large_list(values.type)
        is_filled = pc.greater(pc.list_value_length(values), 0) if is_list else values.is_valid()
        return np.asarray(in_row_order(self.base, is_filled).fill_null(False))

    def modalities(self) -> NDArray[np.int64] | None:
        """Return a bit mask for each sample, with a bit for each kind of media. Return None if all are the same."""
        if not self.has_media:
            return None
        bits = np.zeros(len(self.base), np.int64)
        for bit, name in enumerate(self._media.column_names):
            bits[self._is_filled(name)] |= 1 << bit
        if self.packed:
            bits = np.array([np.bitwise_or.reduce(bits[list(self.members(n))]) for n in range(len(self.dataset))])
        return bits if np.any(bits != bits[:1]) else None

    def modality(self, index: int) -> tuple[str, ...]:
        """Return the names of the media columns that a sample uses."""
        if not self.has_media:
            return ()
        table = self._media[list(self.members(index))]
        return tuple(name for name in table.column_names if any(table[name].to_pylist()))

    def first_media(self, index: int) -> int | None:
        """Return a hash of the first video, image and audio of a sample, or None if it has no media."""
        table = self._media[self.members(index)[0]].to_pylist()[0] if self.has_media else {}
        firsts = [files[:1] if isinstance(files, list) else files for files in table.values() if files]
        return hash(repr(firsts)) if firsts else None

    def count(self, column: str, positions: list[int]) -> int:
        """Return how many files these rows of `base` have in a column that holds lists of media."""
        if not self.has_media or column not in self._media.column_names:
            return 0
        return sum(len(getattr(value, "values", None) or ()) for value in self._media[positions][column])

    def videos(self, position: int) -> list[object]:
        """Return the videos of the row at this position of `base`."""
        if not self.has_videos:
            return []
        return list(self._media[position]["videos"][0].as_py() or [])

"""From a row of a loaded dataset back to the user's own file."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainfeed.errors import DataError

_TEXT_LINES = (".jsonl", ".json", ".ndjson")


@contextmanager
def named_if_unreadable(name: str) -> Iterator[None]:
    """`datasets` does not say which file it failed on."""
    from datasets.exceptions import DatasetGenerationError

    try:
        yield
    except (DatasetGenerationError, ValueError) as error:
        cause = error.__cause__ or error
        raise DataError(f"Cannot read the dataset {name!r}: {cause!r}. Is it empty, or malformed?") from error


@dataclass(frozen=True)
class Place:
    """Where a row is in the user's files. Rows and lines count from 1, as editors do. A header is not a row."""

    file: str | None
    row: int | None
    line: int | None = None  # in a file of JSON lines

    def __str__(self) -> str:
        if self.row is None:
            return "a streamed row"
        line = "" if self.line in (None, self.row) else f" (line {self.line})"
        return f"row {self.row}{line} of {self.file!r}"


@dataclass
class DataSource:
    name: str  # a file, a folder or a hub name
    rows: int
    files: list[str] = field(default_factory=list)  # a folder's, in the order loaded
    builder: str = "json"

    def place(self, row: int) -> Place:
        file, rows = self.name, self.rows
        if self._starts:
            which = bisect.bisect_right(self._starts, row) - 1
            file, rows = self.files[which], self._starts[which + 1] - self._starts[which]
            row -= self._starts[which]
        if file not in self._lines:
            self._lines[file] = _line_numbers(file, rows)
        lines = self._lines[file]
        return Place(file, row + 1, None if lines is None else int(lines[row]))

    @functools.cached_property
    def _lines(self) -> dict[str, NDArray[np.int64] | None]:
        return {}

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The first row of each file, counted only once a row has to be named."""
        if len(self.files) < 2:
            return [0, self.rows] if self.files else []
        from datasets import load_dataset

        try:
            streams = (load_dataset(self.builder, data_files=f, split="train", streaming=True) for f in self.files)
            starts = [0, *itertools.accumulate(sum(1 for _ in stream) for stream in streams)]
        except Exception:  # the row is then named by its place in the folder
            return []
        return starts if starts[-1] == self.rows else []


def _line_numbers(file: str, rows: int) -> NDArray[np.int64] | None:
    """Blank lines make them differ from row numbers. None unless the file has one row a line."""
    if not file.lower().endswith(_TEXT_LINES):
        return None
    try:
        with open(file, "rb") as lines:
            filled = (number for number, line in enumerate(lines, 1) if line.strip())
            numbers = np.fromiter(itertools.islice(filled, rows + 1), np.int64)
    except OSError:
        return None
    return numbers if len(numbers) == rows else None

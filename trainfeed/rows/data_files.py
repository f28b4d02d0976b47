"""Finds a loaded row in the user's own files, and explains why a data file cannot be read."""

import bisect
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from trainfeed.errors import DataError, TrainfeedError

_TEXT_LINES = (".jsonl", ".json", ".ndjson")
_COUNTED_ROWS = 16
_QUOTED = 20  # characters on each side of a syntax error
_SHIFTS_ROWS = re.compile(r"\[(?!0?%?:)|\+")  # in a split: a slice that starts after the first row, or a sum of splits


@contextmanager
def named_if_unreadable(name: str) -> Iterator[None]:
    """Turn an error in loading a dataset into a DataError that names it, which `datasets` does not do."""
    from datasets.exceptions import DatasetGenerationError

    try:
        yield
    except TrainfeedError:
        raise
    except Exception as error:
        # What `datasets` raises for a bad file depends on its version, and on the fallback that failed last.
        if not isinstance(error, DatasetGenerationError | ValueError) and not os.path.exists(name):
            raise
        cause = error.__cause__ or error
        problem = _problem_in(name)
        if isinstance(cause, StopIteration):  # as a cause, contextlib would take it for its own and raise it again
            raise DataError(f"Cannot read the dataset {name!r}: {problem or 'it has no rows.'}") from None
        problem = problem or f"{type(cause).__name__}: {str(cause).strip()}"
        raise DataError(f"Cannot read the dataset {name!r}: {problem}") from error


def _problem_in(name: str) -> str | None:
    """Describe the first problem in a file that the framework has refused, or in the files of a folder."""
    if os.path.isdir(name):
        for entry in sorted(os.scandir(name), key=lambda entry: entry.name):
            if entry.is_file() and (problem := _problem_in(entry.path)):
                return f"in {entry.name!r}, {problem}"
        return None
    if not name.lower().endswith((*_TEXT_LINES, ".csv")):
        return None
    extension = os.path.splitext(name)[1]
    if not extension.islower():
        return f"its extension is {extension!r}. Rename it to end in {extension.lower()}."
    try:
        with open(name, encoding="utf-8-sig") as file:
            return _problem_in_csv(file) if name.endswith(".csv") else _problem_in_json(file)
    except UnicodeDecodeError:
        return "it is not UTF-8 text. Save it as UTF-8."
    except OSError as error:
        return error.strerror


def _problem_in_csv(file: TextIO) -> str | None:
    """Check only that the file has rows. The framework's own message names a malformed line."""
    filled = sum(1 for line in file if line.strip())
    return "it has no rows." if filled < 2 else None


def _problem_in_json(file: TextIO) -> str | None:
    filled = ((number, line.rstrip()) for number, line in enumerate(file, 1) if line.strip())
    first = next(filled, None)
    if first is None:
        return "it is empty."
    if first[1].lstrip().startswith("["):  # one document, not one a line
        file.seek(0)
        return _problem_in_document(file.read(), 1)
    problems = (_problem_in_document(line, number) for number, line in itertools.chain([first], filled))
    return next(filter(None, problems), None)


def _problem_in_document(text: str, first_line: int) -> str | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - _QUOTED, 0) : error.pos + _QUOTED]
        return f"line {first_line + error.lineno - 1}, column {error.colno} is not JSON ({error.msg}), near {near!r}."
    return None


@dataclass(frozen=True)
class RowLocation:
    """Says where a row is in the user's files. Rows and lines count from 1, as editors do. A header is not a row."""

    file: str | None
    row: int | None
    line: int | None = None  # in a file of JSON lines

    def __str__(self) -> str:
        if self.row is None:
            return "a streamed row"
        line = "" if self.line in (None, self.row) else f" (line {self.line})"
        return f"row {self.row}{line} of {self.file!r}"


def name_of_slice(name: str, split: str) -> str | None:
    """Return a name such as "data.jsonl/train[10:]", if this split gives its rows other numbers than the file does."""
    return os.path.join(name, split) if _SHIFTS_ROWS.search(split) else None


@dataclass
class DataSource:
    """Describes one loaded dataset. The field names are stored in `trainfeed_tokens.json`."""

    name: str  # a file, a folder or a hub name
    rows: int
    files: list[str] = field(default_factory=list)  # a folder's, in the order loaded
    builder: str = "json"  # the format, as `load_dataset` names it
    slice_name: str | None = None  # if only a slice was loaded. Its rows are then numbered within that slice

    def locate(self, row: int) -> tuple[str, int, int]:
        """Return the file that has the row at this index, the row's index in that file, and the file's rows."""
        if not self._starts:
            return self.slice_name or self.name, row, self.rows
        which = bisect.bisect_right(self._starts, row) - 1
        return self.files[which], row - self._starts[which], self._starts[which + 1] - self._starts[which]

    def place(self, row: int) -> RowLocation:
        """Return the file, row and line of the row at this index."""
        file, row, rows = self.locate(row)
        if file not in self._lines:
            self._lines[file] = _line_numbers(file, rows)
        lines = self._lines[file]
        return RowLocation(file, row + 1, None if lines is None else int(lines[row]))

    def parts(self) -> list[tuple[str, int, int]]:
        """Return each file that `place` can name, with the index of its first row and its number of rows."""
        if not self._starts:
            return [(self.slice_name or self.name, 0, self.rows)]
        bounds = zip(self.files, itertools.pairwise(self._starts), strict=True)
        return [(file, start, stop - start) for file, (start, stop) in bounds]

    @functools.cached_property
    def _lines(self) -> dict[str, NDArray[np.int64] | None]:
        return {}

    @functools.cached_property
    def _starts(self) -> list[int]:
        """Return the index of each file's first row. The files are counted only when a row has to be named."""
        if self.slice_name:
            return []
        if len(self.files) < 2:
            return [0, self.rows] if self.files else []
        try:
            starts = [0, *itertools.accumulate(map(self._rows_in, self.files))]
        except Exception:  # the row is then named by its position in the whole folder
            return []
        return starts if starts[-1] == self.rows else []

    def _rows_in(self, file: str) -> int:
        """Count a file's rows without reading or decoding the videos that it may hold."""
        import pyarrow.parquet
        from datasets import load_dataset

        if self.builder == "parquet":
            return int(pyarrow.parquet.read_metadata(file).num_rows)
        stream = load_dataset(self.builder, data_files=file, split="train", streaming=True)
        return sum(map(len, stream.with_format("arrow").iter(_COUNTED_ROWS)))


def _line_numbers(file: str, rows: int) -> NDArray[np.int64] | None:
    """Return each row's line number, which blank lines shift. Return None unless the file has one row on each line."""
    if not file.lower().endswith(_TEXT_LINES):
        return None
    try:
        with open(file, "rb") as lines:
            filled = (number for number, line in enumerate(lines, 1) if line.strip())
            numbers = np.fromiter(itertools.islice(filled, rows + 1), np.int64)
    except OSError:
        return None
    return numbers if len(numbers) == rows else None

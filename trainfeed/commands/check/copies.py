"""Copies a data file without some of its rows, and changes nothing else."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow.parquet as pq

# In Latin-1 each byte is one character, so any bytes are copied as they are.
_BYTES, _BOM, _SPACE = "latin-1", "\xef\xbb\xbf", " \t\r\n"
_GAP = re.compile(f"[{_SPACE},]*")
Pieces = Iterator[tuple[str, bool]]  # all of a file's text, and whether each piece is a row


def copy_without(source: Path, target: Path, rows: int, removed: Set[int]) -> None:
    """Write `source` to `target` without the rows at these indices. `rows` is how many the framework loaded.

    Raises:
        ValueError: The file's rows cannot be matched with those that were loaded. The message says why.
    """
    if source.suffix == ".parquet":
        found = _copy_parquet(source, target, removed)
    elif source.suffix in (".json", ".jsonl", ".ndjson", ".csv"):
        found = _copy_text(source, target, removed)
    else:
        raise ValueError("only JSON, JSON Lines, CSV and Parquet can be copied")
    if found != rows:
        raise ValueError(f"the framework loaded {rows:,} rows from it, but it seems to have {found:,}")
    if source.suffix == ".csv":
        _compare_csv(source, target, rows, removed)


def _copy_text(source: Path, target: Path, removed: Set[int]) -> int:
    with open(source, encoding=_BYTES, newline="") as file, open(target, "w", encoding=_BYTES, newline="") as copy:
        start = copy.write(_BOM) if file.read(len(_BOM)) == _BOM else 0
        file.seek(start)
        first = next((char for char in iter(lambda: file.read(1), "") if char not in _SPACE), "")
        file.seek(start)
        if source.suffix != ".csv" and first == "[":
            return _copy_array(file.read(), copy.write, removed)
        rows = 0
        for text, is_row in _csv_records(file) if source.suffix == ".csv" else _json_lines(file):
            if not (is_row and rows in removed):
                copy.write(text)
            rows += is_row
        return rows


def _json_lines(file: TextIO) -> Pieces:
    for number, line in enumerate(file, 1):
        is_row = bool(line.strip(_SPACE))
        try:
            if is_row and not isinstance(json.loads(line), dict):
                raise ValueError
        except ValueError:
            raise ValueError(f"line {number} is not one JSON object. Save it with one row on each line") from None
        yield line, is_row


def _csv_records(file: TextIO) -> Pieces:
    csv.field_size_limit(sys.maxsize)
    parsed, lines = itertools.tee(file)
    reader, taken, has_header = csv.reader(parsed), 0, False
    for _ in reader:
        text, taken = "".join(itertools.islice(lines, reader.line_num - taken)), reader.line_num
        is_filled = bool(text.strip(_SPACE))
        yield text, is_filled and has_header
        has_header |= is_filled


def _compare_csv(source: Path, target: Path, rows: int, removed: Set[int]) -> None:
    """Read both files with pandas, as the frameworks do. CSV readers can differ on where a row ends."""
    import pandas  # type: ignore[import-untyped]

    before, after = (pandas.read_csv(path, dtype=str, na_filter=False).to_numpy() for path in (source, target))
    if len(before) != rows or not np.array_equal(np.delete(before, list(removed), axis=0), after):
        raise ValueError("CSV readers do not agree on where its rows end. Check its quotes and line endings")


def _copy_array(text: str, write: Callable[[str], object], removed: Set[int]) -> int:
    def after_gap(at: int) -> int:
        gap = _GAP.match(text, at)
        return gap.end() if gap else at

    decoder, rows, separator = json.JSONDecoder(strict=False), 0, ""
    start = end = after_gap(text.index("[") + 1)
    write(text[:start])
    while not text.startswith("]", start):
        _, end = decoder.raw_decode(text, start)
        following = after_gap(end)
        if rows not in removed:
            write(separator + text[start:end])
            separator = text[end:following]  # written only if another row follows
        start, rows = following, rows + 1
    write(text[end:])
    return rows


def _copy_parquet(source: Path, target: Path, removed: Set[int]) -> int:
    with pq.ParquetFile(source) as file:
        group = file.metadata.row_group(0)
        columns = [group.column(at) for at in range(group.num_columns)]
        options = {
            "compression": columns[0].compression.replace("UNCOMPRESSED", "NONE"),
            "use_compliant_nested_type": not any(".list.item" in column.path_in_schema for column in columns),
            "use_deprecated_int96_timestamps": any(column.physical_type == "INT96" for column in columns),
        }
        metadata = {key: value for key, value in (file.metadata.metadata or {}).items() if key != b"ARROW:schema"}
        rows = 0
        with pq.ParquetWriter(target, file.schema_arrow.with_metadata(metadata), **options) as writer:
            for table in map(file.read_row_group, range(file.num_row_groups)):
                if any(kept := [row not in removed for row in range(rows, rows + len(table))]):
                    writer.write_table(table.filter(kept))
                rows += len(table)
        return rows

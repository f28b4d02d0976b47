"""Copies a data file without some of its rows, and changes nothing else."""

import codecs
import csv
import itertools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import TextIO

import pyarrow.parquet as pq

from trainfeed.video.sources import arrow_refs

_SPACE = " \t\r\n"
_GAP = re.compile(f"[{_SPACE},]*")
Pieces = Iterator[tuple[str, object]]  # all of a file's text, and the row that each piece is, or None
Removed = Mapping[int, Set[str]]  # by a row's index: the texts that it had when the framework loaded it


def texts_in(value: object) -> set[str]:
    """Return the texts in a row. Loading keeps those, though it may rename columns, convert numbers and move bytes."""
    if isinstance(value, dict | list):
        return set().union(*map(texts_in, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or not value or arrow_refs.is_reference(value):
        return set()
    try:
        return texts_in(json.loads(value))  # `datasets` holds values of mixed types as JSON text
    except (ValueError, RecursionError):
        return {value}


def copy_without(source: Path, target: Path, rows: int, removed: Removed) -> None:
    """Write `source` to `target` without the `removed` rows. `rows` is how many the framework loaded.

    Raises:
        ValueError: The file's rows cannot be matched with those that were loaded. The message says why.
    """
    if source.suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".parquet"):
        raise ValueError("only JSON, JSON Lines, CSV and Parquet can be copied")
    found = (_copy_parquet if source.suffix == ".parquet" else _copy_text)(source, target, removed)
    if found != rows:
        raise ValueError(f"the framework loaded {rows:,} rows from it, but it seems to have {found:,}")


def _is_kept(index: int, row: object, removed: Removed) -> bool:
    """Return whether to copy a row. An index alone could remove a good one, so its content must match too."""
    if index in removed and not removed[index] <= texts_in(row):
        raise ValueError(
            f"its row {index + 1:,} is not the one that the framework loaded there. Either a `split` or a plugin "
            "changes its rows, or the file has changed since `datasets` cached it"
        )
    return index not in removed


def _copy_text(source: Path, target: Path, removed: Removed) -> int:
    with open(source, "rb") as start:
        encoding = "utf-8-sig" if start.read(3) == codecs.BOM_UTF8 else "utf-8"
    with open(source, encoding=encoding, newline="") as file, open(target, "w", encoding=encoding, newline="") as copy:
        first = next((char for char in iter(lambda: file.read(1), "") if char not in _SPACE), "")
        file.seek(0)
        if source.suffix != ".csv" and first == "[":
            return _copy_array(file.read(), copy, removed)
        rows = 0
        for text, row in _csv_records(file) if source.suffix == ".csv" else _json_lines(file):
            if row is None or _is_kept(rows, row, removed):
                copy.write(text)
            rows += row is not None
        return rows


def _json_lines(file: TextIO) -> Pieces:
    for number, line in enumerate(file, 1):
        try:
            yield line, json.loads(line) if line.strip(_SPACE) else None
        except ValueError:
            raise ValueError(f"line {number} is not one JSON object. Save it with one row on each line") from None


def _csv_records(file: TextIO) -> Pieces:
    csv.field_size_limit(sys.maxsize)
    parsed, lines = itertools.tee(file)
    reader, taken, has_header = csv.reader(parsed), 0, False
    for cells in reader:
        text, taken = "".join(itertools.islice(lines, reader.line_num - taken)), reader.line_num
        is_filled = bool(text.strip(_SPACE))
        yield text, cells if is_filled and has_header else None
        has_header |= is_filled


def _copy_array(text: str, copy: TextIO, removed: Removed) -> int:
    def after_gap(at: int) -> int:
        gap = _GAP.match(text, at)
        return gap.end() if gap else at

    decoder, rows, separator = json.JSONDecoder(strict=False), 0, ""
    start = end = after_gap(text.index("[") + 1)
    copy.write(text[:start])
    while not text.startswith("]", start):
        row, end = decoder.raw_decode(text, start)
        following = after_gap(end)
        if _is_kept(rows, row, removed):
            copy.write(separator + text[start:end])
            separator = text[end:following]  # written only if another row follows
        start, rows = following, rows + 1
    copy.write(text[end:])
    return rows


def _copy_parquet(source: Path, target: Path, removed: Removed) -> int:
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
                kept = [
                    index not in removed or _is_kept(index, table.slice(index - rows, 1).to_pylist(), removed)
                    for index in range(rows, rows + len(table))
                ]
                if any(kept):
                    writer.write_table(table.filter(kept))
                rows += len(table)
        return rows

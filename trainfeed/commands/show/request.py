"""Parses `--rows`, and finds the rows that it names."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePath

from trainfeed.errors import TrainfeedError
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.runtime.console import count
from trainfeed.video.sources import places

MAX_ROWS = 20
_LISTED_FILES = 8
_ITEM = re.compile(r"(?:(.+):)?\s*(\d{1,15})(?:-(\d{1,15}))?")


@dataclass(frozen=True)
class Wanted:
    """One row number from `--rows`."""

    file: str | None  # None stands for each file that has such a row
    number: int  # from 1, as `check` counts


@dataclass(frozen=True)
class _File:
    name: str
    first_id: int
    rows: int


def parse(text: str) -> list[Wanted]:
    """Parse the value of `--rows`. A file's name applies to all the numbers that follow it."""
    wanted: list[Wanted] = []
    file = None
    for item in text.split(","):
        found = _ITEM.fullmatch(item.strip())
        if found is None or not 1 <= int(found[2]) <= int(found[3] or found[2]):
            raise TrainfeedError(
                f"--rows takes row numbers, counted from 1, as in 1,7 or 3-5 or train.jsonl:1,7; got {item!r}."
            )
        file, numbers = found[1] or file, range(int(found[2]), int(found[3] or found[2]) + 1)
        if len(wanted) + len(numbers) > MAX_ROWS:
            raise TrainfeedError(f"--rows names more than {MAX_ROWS} rows, which is the most that a page shows.")
        wanted += [Wanted(file, number) for number in numbers]
    return wanted


def ids_of(wanted: list[Wanted], catalog: RowCatalog) -> list[int]:
    """Return the ids of the wanted rows, without duplicates."""
    files = [
        _File(name, (number << ROW_BITS) + first, rows)
        for number, source in enumerate(catalog.sources)
        for name, first, rows in source.parts()
    ]
    ids = []
    for one in wanted:
        named = [file for file in files if one.file is None or _is_named(file.name, one.file)]
        if not named:
            raise TrainfeedError(f"--rows names {places.shown(one.file or '')!r}, but the data is {_listed(files)}.")
        found = [file.first_id + one.number - 1 for file in named if one.number <= file.rows]
        if not found:
            raise TrainfeedError(f"There is no row {one.number} in {_listed(named)}.")
        ids += found
    ids = list(dict.fromkeys(ids))
    if len(ids) > MAX_ROWS:
        raise TrainfeedError(
            f"With {count(len(files), 'data file')}, --rows names {len(ids):,} rows, and a page shows at most "
            f"{MAX_ROWS}. Put a file's name before the numbers, as in {PurePath(places.shown(files[0].name)).name}:1."
        )
    return ids


def _is_named(file: str, name: str) -> bool:
    """Return whether `name` is the file's path, or the last parts of it."""
    ending = PurePath(name).parts
    return PurePath(file).parts[-len(ending) :] == ending or os.path.realpath(file) == os.path.realpath(name)


def _listed(files: list[_File]) -> str:
    names = [f"{places.shown(file.name)!r} ({count(file.rows, 'row')})" for file in files[:_LISTED_FILES]]
    if len(files) > _LISTED_FILES:
        names.append(f"and {len(files) - _LISTED_FILES:,} more")
    return ", ".join(names)

"""Chooses the rows to show: those that `--rows` names, or else three lengths and the first row with each problem."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from trainfeed.balance.lengths import tokens_in
from trainfeed.commands.show.encoder import Encoder, Split
from trainfeed.commands.survey import in_parallel
from trainfeed.errors import Fault, TrainfeedError
from trainfeed.reading import recording
from trainfeed.rows.events import Action, RowEvent
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.runtime.console import count
from trainfeed.video.sources import places

MAX_ROWS = 20
_LISTED_FILES = 8
_ITEM = re.compile(r"(?:(.+):)?\s*(\d{1,15})(?:-(\d{1,15}))?")
Chosen = dict[int, list[str]]  # why, by row id


@dataclass(frozen=True)
class RowNumber:
    """One row number from `--rows`."""

    file: str | None  # None stands for each file that has such a row
    number: int  # from 1, as `check` counts


@dataclass(frozen=True)
class _File:
    name: str
    first_id: int
    rows: int


def parse(text: str) -> list[RowNumber]:
    """Parse the value of `--rows`. A file's name applies to all the numbers that follow it."""
    wanted: list[RowNumber] = []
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
        wanted += [RowNumber(file, number) for number in numbers]
    return wanted


def ids_of(wanted: list[RowNumber], catalog: RowCatalog) -> list[int]:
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


def _measure(encoder: Encoder, split: Split, positions: Sequence[int]) -> tuple[list[tuple[int, int]], list[RowEvent]]:
    """Return the tokens and the id of each usable row, and the events of all rows."""
    lengths, events = [], []
    for position in positions:
        row_id = split.row_ids.of(position)[0]
        with recording.record("count"):
            encoded = encoder.encode(split.rows[position], row_id)
        events += encoded.events
        if encoded.samples:
            lengths.append((tokens_in(encoded.samples), row_id))
    return lengths, events


def choose(encoder: Encoder) -> Chosen:
    """Return the rows to show, each with its reasons. This counts the tokens of every row, but decodes no video."""
    events, lengths = list(encoder.session.framework.provenance.events), [np.empty((0, 2), np.int64)]
    for split in encoder.splits:
        measure, title = functools.partial(_measure, encoder, split), "Measuring every row (--rows is quicker)"
        for measured, found in in_parallel(measure, range(len(split.rows)), encoder.session, title):
            events += found
            if split.is_trained:
                lengths.append(np.array(measured, np.int64).reshape(-1, 2))

    chosen: Chosen = {}
    by_length = np.unique(np.concatenate(lengths), axis=0)[:, 1].tolist()
    if by_length:
        for why, at in (("the shortest", 0), ("a middle one", len(by_length) // 2), ("the longest", -1)):
            chosen.setdefault(by_length[at], []).append(why)
    for row_id, why in _first_faults(events):
        chosen.setdefault(row_id, []).append(why)
    return chosen


def _first_faults(events: list[RowEvent]) -> list[tuple[int, str]]:
    """Return the first row with each kind of event, and a label that says how many rows have that kind."""
    kinds: dict[tuple[Action, str, Fault | None], set[int]] = {}
    for event in events:
        if event.row is not None:
            kinds.setdefault((event.action, event.reason, event.fault), set()).add(event.row)
    firsts = sorted({(min(rows), len(rows)) for rows in kinds.values()})
    return [(row, f"the first of {rows:,} such rows" if rows > 1 else "the only such row") for row, rows in firsts]

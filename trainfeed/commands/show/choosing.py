"""Chooses rows when `--rows` is not given: the shortest, a middle one, the longest, and the first with each problem."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainfeed.balance.lengths import tokens_in
from trainfeed.commands.show.encoder import Encoder, Split
from trainfeed.commands.survey import in_parallel
from trainfeed.errors import Fault
from trainfeed.reading import recording
from trainfeed.rows.events import Action, RowEvent

Chosen = dict[int, list[str]]  # why, by row id


@dataclass
class _Measured:
    lengths: list[tuple[int, int]] = field(default_factory=list)  # the tokens and the id of each usable row
    events: list[RowEvent] = field(default_factory=list)


def _measure(encoder: Encoder, split: Split, positions: Sequence[int]) -> _Measured:
    measured = _Measured()
    for position in positions:
        row_id = split.row_ids.of(position)[0]
        with recording.record("count"):
            encoded = encoder.encode(split.rows[position], row_id)
        measured.events += encoded.events
        if encoded.samples:
            measured.lengths.append((tokens_in(encoded.samples), row_id))
    return measured


def choose(encoder: Encoder) -> Chosen:
    """Return the rows to show, each with its reasons. This counts the tokens of every row, but decodes no video."""
    events, lengths = list(encoder.session.framework.provenance.events), [np.empty((0, 2), np.int64)]
    for split in encoder.splits:
        measure, title = functools.partial(_measure, encoder, split), "Measuring every row (--rows is quicker)"
        for measured in in_parallel(measure, range(len(split.rows)), encoder.session, title):
            events += measured.events
            if split.is_trained:
                lengths.append(np.array(measured.lengths, np.int64).reshape(-1, 2))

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
    firsts = {(min(rows), len(rows)) for rows in kinds.values()}
    return [
        (row, f"the first of {rows:,} such rows" if rows > 1 else "the only such row") for row, rows in sorted(firsts)
    ]

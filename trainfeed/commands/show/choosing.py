"""Chooses rows when `--rows` is not given: the shortest, a middle one, the longest, and the first with each problem."""

from dataclasses import dataclass, field

import numpy as np

from trainfeed.balance.token_counts import tokens_in
from trainfeed.commands.show.encoder import Encoder, Split
from trainfeed.commands.survey import chunk_size, in_parallel
from trainfeed.errors import Fault
from trainfeed.reading import recording
from trainfeed.rows.events import Action, RowEvent
from trainfeed.schedule.layout import ceil_div

Chosen = dict[int, list[str]]  # why, by row id


@dataclass
class _Measured:
    lengths: list[tuple[int, int]] = field(default_factory=list)  # the tokens and the id of each usable row
    events: list[RowEvent] = field(default_factory=list)


class _RowChunks:
    def __init__(self, encoder: Encoder, split: Split) -> None:
        self._encoder, self._split = encoder, split
        self._size = chunk_size(len(split.rows))

    def __len__(self) -> int:
        return ceil_div(len(self._split.rows), self._size)

    def __getitem__(self, chunk: int) -> _Measured:
        measured, split = _Measured(), self._split
        for position in range(len(split.rows))[chunk * self._size : (chunk + 1) * self._size]:
            row_id = split.origins.of(position)[0]
            with recording.record("count"):
                encoded = self._encoder.encode(split.rows[position], row_id)
            measured.events += encoded.notes
            if encoded.samples:
                measured.lengths.append((tokens_in(encoded.samples), row_id))
        return measured


def choose(encoder: Encoder) -> Chosen:
    """Return the rows to show, each with its reasons. This counts the tokens of every row, but decodes no video."""
    events, lengths = list(encoder.session.framework.provenance.notes), [np.empty((0, 2), np.int64)]
    for split in encoder.splits:
        title = "Measuring every row (--rows is quicker)"
        for measured in in_parallel(_RowChunks(encoder, split), encoder.session, title):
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

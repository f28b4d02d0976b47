"""Reads a stream in one worker. Each sample names its rows, and reading can resume from an earlier position."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from trainfeed.rows.events import EventQueue
from trainfeed.rows.preprocessing.row_map import Made, Row, RowMap
from trainfeed.rows.row_ids import RowExcerpt, digest
from trainfeed.runtime import console, patching
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    import datasets

# The steps of `datasets` whose saved state is complete. The state of a shuffle leaves out the rows in its buffer.
_RESTORABLE = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
CHANGED = "The stream does not give the rows that it gave before the resume. Some may be trained twice, or missed."


@dataclass(frozen=True)
class StreamPosition:
    """Marks a position in one worker's part of a stream. The field names are stored in checkpoints."""

    rows: int = 0  # how many rows are finished
    row_digest: int | None = None  # of the last of those
    samples: int = 0  # taken from the rows that follow
    sample_digest: int | None = None  # of the last of those
    # The state of `datasets` after `state_rows`. That is before the last row, which is read again to check the state.
    state: Record | None = None
    state_rows: int = 0


class StreamedSample(NamedTuple):
    """Holds a sample of a stream, with its rows and its position."""

    sample: Row | list[Row]  # a pack of ms-swift's is a list
    excerpts: list[RowExcerpt]  # the rows that start in it
    position: StreamPosition  # just after this sample


class Stream:
    """Reads a stream that trainfeed did not see being built. Each of its rows is one sample."""

    is_traced = False  # whether we made it, and so know that it is the same on every rank
    chunk = 1  # the rows that are made into samples together

    def __init__(self, rows: Iterable[Row], event_queue: EventQueue) -> None:
        self.rows, self.event_queue = rows, event_queue

    def shard(self, count: int, index: int) -> "Stream":
        """Return one rank's shards, as accelerate takes them."""
        sharded = copy.copy(self)
        sharded.rows = self.rows.shard(num_shards=count, index=index)  # type: ignore[attr-defined]
        return sharded

    def trace(self, row: Row) -> RowExcerpt:
        """Return the excerpt that identifies a row."""
        return RowExcerpt.of_foreign(row)

    def make(self, rows: list[Row], counts_only: bool) -> list[Made]:
        """Turn a chunk of rows into samples, each with the rows that start in it."""
        return [(row, [self.trace(row)]) for row in rows]

    def samples(self, start: StreamPosition, counts_only: bool) -> Iterator[StreamedSample]:
        """Yield the samples after `start`. With `counts_only` they will not be trained, so they need no pixels."""
        rows, before = self._rows_after(start), start
        keeps_state = _is_restorable(getattr(self.rows, "_ex_iterable", None))
        while True:
            state = self.rows.state_dict() if keeps_state and before.rows else None  # type: ignore[attr-defined]
            if not (chunk := list(itertools.islice(rows, self.chunk))):
                return
            last = digest([self.trace(chunk[-1])])
            after = StreamPosition(before.rows + len(chunk), last, state=state, state_rows=before.rows if state else 0)
            made = self.make(chunk, counts_only)
            taken = self._samples_done(made, before)
            for number, (sample, excerpts) in enumerate(made[taken:], taken + 1):
                within = replace(before, samples=number, sample_digest=digest(excerpts))
                yield StreamedSample(sample, excerpts, after if number == len(made) else within)
            before = after

    def _samples_done(self, made: list[Made], position: StreamPosition) -> int:
        """Return how many of a chunk's samples came before a resume. A row may have gone bad since, or been fixed."""
        if not position.samples:
            return 0
        self.event_queue.take()  # these events are already in the ledger
        matches = [number for number, (_, excerpts) in enumerate(made, 1) if digest(excerpts) == position.sample_digest]
        if not matches:
            console.say(CHANGED)
        return min(matches, key=lambda number: abs(number - position.samples), default=position.samples)

    def _rows_after(self, position: StreamPosition) -> Iterator[Row]:
        if position.state is not None and _is_restorable(getattr(self.rows, "_ex_iterable", None)):
            try:
                with _starting_from(self.rows, position.state):
                    rows = iter(self.rows)
                    if self._skip_rows(rows, position.rows - position.state_rows, position):
                        return rows
            except LookupError:  # the state is of another version of `datasets`, or of other steps
                pass
        rows = iter(self.rows)
        if not self._skip_rows(rows, position.rows, position):
            console.say(CHANGED)
        return rows

    def _skip_rows(self, rows: Iterator[Row], count: int, position: StreamPosition) -> bool:
        """Skip `count` rows, and return whether the last of them is the one that `position` recorded."""
        if not count:
            return True
        last = None
        for row in itertools.islice(rows, count):
            last = row
            self.event_queue.take()  # these events are already in the ledger
        return last is not None and digest([self.trace(last)]) == position.row_digest


class TracedStream(Stream):
    """Reads a stream whose rows carry ids. We run its last map ourselves, so a resume can skip rows without it."""

    is_traced = True

    def __init__(
        self, rows: Iterable[Row], event_queue: EventQueue, row_map: RowMap | None = None, chunk: int = 1
    ) -> None:
        super().__init__(rows, event_queue)
        self._row_map, self.chunk = row_map, chunk

    def trace(self, row: Row) -> RowExcerpt:
        return RowExcerpt.take(dict(row))

    def make(self, rows: list[Row], counts_only: bool) -> list[Made]:
        if self._row_map is None:
            return [(row, [RowExcerpt.take(row)]) for row in map(dict, rows)]
        row_map = self._row_map
        if counts_only:
            row_map = copy.copy(row_map)
            row_map.purpose = "count"
        return row_map.streamed(rows)


@contextmanager
def last_map(row_map: RowMap, event_queue: EventQueue, chunk: int | None = None) -> Iterator[list[TracedStream]]:
    """Intercept the framework's call that maps a stream with `row_map`. The yielded list then holds that stream."""
    import datasets

    found: list[TracedStream] = []

    def map_(
        original: Original, rows: "datasets.IterableDataset", /, *args: object, batch_size: int = 1000, **kwargs: object
    ) -> object:
        if args and args[0] is row_map:
            found.append(TracedStream(rows, event_queue, row_map, chunk or batch_size))
        return original(rows, *args, batch_size=batch_size, **kwargs)

    row_map.streams, row_map.keeps_ids = True, False
    with patching.wrapped(datasets.IterableDataset, "map", map_):
        yield found


@contextmanager
def _starting_from(rows: "datasets.IterableDataset", state: Record) -> Iterator[None]:
    rows.load_state_dict(copy.deepcopy(state))
    try:
        yield
    finally:
        rows.load_state_dict(None)  # or every later iteration would start there


def _is_restorable(step: object) -> bool:
    inner = getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]
    return type(step).__name__ in _RESTORABLE and all(each is None or _is_restorable(each) for each in inner)

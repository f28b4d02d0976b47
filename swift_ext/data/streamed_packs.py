"""Follows rows through ms-swift's streamed packing, whose own processes silently drop a row that fails."""

import copy
import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.queues import Queue
from typing import TYPE_CHECKING, Any

from swift_ext.data.preprocessing import event_of
from trainfeed.reading.recording import Purpose, Read
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import INVALID, OVER_LENGTH, EventQueue, RowEvent
from trainfeed.rows.preprocessing.row_map import Row, RowFailure, RowMap
from trainfeed.rows.preprocessing.streamed import CHANGED, StreamedSample, StreamPosition, TracedStream
from trainfeed.rows.row_ids import RowExcerpt, digest
from trainfeed.runtime import console

if TYPE_CHECKING:
    from swift.dataset import IterablePackingDataset
    from swift.template import Template

_ORIGIN = "trainfeed_origin"


@dataclass
class _Job:
    """A row for a packing process to encode. `reader` identifies the iteration that sent it."""

    row: Row
    purpose: Purpose
    reader: str = ""


@dataclass
class _Origin:
    """The rows that an encoded sample came from."""

    excerpts: list[RowExcerpt]
    unread: Row | None  # the row, if it was only counted
    piece: int  # `truncation_strategy: split` makes several samples of a row


@dataclass
class _Result:
    """A packing process's answer to a `_Job`."""

    samples: list[Row]
    events: list[RowEvent]
    reads: list[Read]
    failure: RowFailure | None = None
    reader: str = ""


class _PackEncoder(RowMap):
    """Encodes the rows of jobs, inside a packing process."""

    def __init__(self, session: ReadingSession, template: "Template", strict: bool) -> None:
        super().__init__(session, EventQueue())
        self._session = session  # a spawned process opens it as it unpickles this
        self._template, self._strict = template, strict

    def transform(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        encoded = self._template.encode(row, return_length=True)
        if not encoded:
            return RowEvent(row_id, "dropped", INVALID, "the template returns no sample for it")
        return encoded if isinstance(encoded, list) else [encoded]

    def event_if_skippable(self, row_id: int | None, error: Exception) -> RowEvent | None:
        event = event_of(row_id, "dropped", error)
        return event if event.reason == OVER_LENGTH or not self._strict else None

    def do(self, job: _Job) -> _Result:
        self.purpose = job.purpose
        unread = copy.deepcopy(job.row) if job.purpose == "count" else None
        try:
            made = self.streamed([job.row])
        except RowFailure as failure:
            return _Result([], [], [], failure, job.reader)
        samples = [
            {**sample, _ORIGIN: _Origin(excerpts, unread, piece)} for piece, (sample, excerpts) in enumerate(made)
        ]
        return _Result(samples, *self._event_queue.take(), reader=job.reader)


class TracingTemplate:
    """Replaces the template in the packing processes. It adds row events to our jobs, and passes on all else."""

    def __init__(self, session: ReadingSession, template: "Template", strict: bool) -> None:
        vars(self).update(encoding=_PackEncoder(session, template, strict), template=template)

    def __getattr__(self, name: str) -> Any:
        if name == "template":  # while it is unpickled
            raise AttributeError(name)
        return getattr(self.template, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.template, name, value)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    def encode(self, data: _Job | Row, **options: object) -> object:
        return self.encoding.do(data) if isinstance(data, _Job) else self.template.encode(data, **options)


class _Results:
    """Replaces the queue from the packing processes, and takes the row events out of each result."""

    def __init__(self, queue: "Queue[tuple[int, _Result]]", event_queue: EventQueue, reader: str) -> None:
        self._queue, self._event_queue, self._reader = queue, event_queue, reader

    def get(self, timeout: float | None = None) -> tuple[int, list[Row] | Row]:
        number, result = self._queue.get(timeout=timeout)
        while result.reader != self._reader:  # left by a worker that was ended early
            number, result = self._queue.get(timeout=timeout)
        if result.failure:
            raise result.failure
        self._event_queue.add(result.events, result.reads)
        return number, result.samples[0] if len(result.samples) == 1 else result.samples


class _Jobs:
    """Turns rows into jobs. The packer peeks at the first row and starts again; that must not reread the stream."""

    def __init__(self, rows: Iterable[Row], purpose: Purpose) -> None:
        self.purpose = purpose
        self.reader = uuid.uuid4().hex
        self._rest = iter(rows)
        self._first = list(itertools.islice(self._rest, 1))

    def __iter__(self) -> Iterator[_Job]:
        for row in itertools.chain(self._first, self._rest):
            yield _Job(row, self.purpose, self.reader)


class PackedStream(TracedStream):
    """A stream of packs. A pack depends on the lengths of all earlier rows, so a resume counts their tokens again."""

    def __init__(self, rows: Iterable[Row], event_queue: EventQueue, packer: "IterablePackingDataset") -> None:
        super().__init__(rows, event_queue)
        self._packer = packer

    def samples(self, start: StreamPosition, counts_only: bool) -> Iterator[StreamedSample]:
        packer = copy.copy(self._packer)
        packer.dataset = jobs = _Jobs(self.rows, "count" if counts_only or start.samples else "train")
        packer._out_queue = _Results(packer._out_queue, self.event_queue, jobs.reader)
        for number, pack in enumerate(packer, 1):
            excerpts = [excerpt for member in pack for excerpt in member[_ORIGIN].excerpts]
            position = StreamPosition(samples=number, sample_digest=digest(excerpts))
            if number <= start.samples:
                self.event_queue.take()  # the ledger has these
                if number == start.samples:
                    jobs.purpose = "count" if counts_only else "train"
                    if position != start:
                        console.say(CHANGED)
                continue
            members = pack if counts_only else [read for member in pack for read in self._with_pixels(member)]
            excerpts = [excerpt for member in members for excerpt in member.pop(_ORIGIN).excerpts]
            if members:
                yield StreamedSample(members, excerpts, position)

    def _with_pixels(self, member: Row) -> list[Row]:
        """Encode a row again, with pixels, if a resume only counted it but its pack is still to be trained."""
        origin: _Origin = member[_ORIGIN]
        if origin.unread is None:
            return [member]
        result = self._packer.template.encoding.do(_Job(origin.unread, "train"))
        if result.failure:
            raise result.failure
        self.event_queue.add([event for event in result.events if event.action == "dropped"], result.reads)
        return result.samples[origin.piece : origin.piece + 1]

"""Defines the function that a dataset map calls, in the main process or in a worker."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil

from trainfeed.reading import recording
from trainfeed.reading.recording import Fingerprint, Purpose, Read, Recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import INVALID, NOT_TRAINED, EventQueue, RowEvent, take_events
from trainfeed.rows.row_ids import ROW, RowExcerpt
from trainfeed.runtime.heartbeat import Activity
from trainfeed.video.sources import places

Row = dict[str, Any]
Columns = dict[str, list[Any]]
RowIds = list[int | None]
Made = tuple[Row, list[RowExcerpt]]  # a stream's sample, and the rows that start in it
# This column holds a `MapRecord` as JSON, on one row that was kept. So it is cached with the map's result.
RECORD = "trainfeed_record"
_RECORD_VERSION = 2  # in the map's cache key. Raise it when a cached map would lack something that we now need
_BEAT_S = 0.05
_REQUESTS_AT_ONCE = 32  # to servers, for the sizes of videos


class RowFailure(Exception):
    """A row raised an error that ends the run. `args` are its id and the cause: only the main process can name it."""


@dataclass
class Outcome:
    """Holds the samples that some rows became, and what was recorded while they were made."""

    samples: list[Row] = field(default_factory=list)  # each with ROW
    events: list[RowEvent] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # each video's length
    reads: list[Read] = field(default_factory=list)
    fingerprints: set[Fingerprint] = field(default_factory=set)  # these two are as in a `Recording`
    remote_sizes: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class MapRecord:
    """Records what happened to some rows of a map, and the state of the media files at that time."""

    events: list[RowEvent]
    seconds: list[float]
    sizes: dict[str, list[int]]  # of each video, in each place where it may be
    session: str
    fingerprints: list[Fingerprint]  # of each video

    def to_json(self) -> str:
        fields = dict(vars(self))
        events = [dataclasses.asdict(event) for event in fields.pop("events")]
        return json.dumps({"notes": events, **fields})  # cached maps store the events under this key

    @classmethod
    def from_json(cls, text: str) -> "MapRecord":
        fields = json.loads(text)
        return cls([RowEvent(**event) for event in fields.pop("notes")], **fields)


def rows_of(batch: Mapping[str, Any]) -> list[Row]:
    """Turn a batch of columns into a list of rows. `columns_of` does the reverse."""
    columns = {name: batch[name] for name in batch}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def columns_of(rows: list[Row]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


class RowMap:
    """Maps rows to samples. Subclasses implement `transform`, or `run` if rows depend on each other.

    Its pickle is part of the `datasets` cache key, so it holds what shapes the result, and no session.
    """

    purpose: Purpose = "count"
    media_root = ""  # where a video may also be looked for
    streams = False  # it maps a stream, while that trains
    trains_its_tokens = False  # training reads the videos again, but takes the tokens from this map
    keeps_ids = True  # in a stream's samples; not in those that a collator gets

    def __init__(self, session: ReadingSession, event_queue: EventQueue) -> None:
        bad_row_settings = (session.settings.max_lost_frames,)  # those that decide whether a row can be used
        self._basis = session.tokens_key, bad_row_settings, _RECORD_VERSION
        self._event_queue = event_queue
        self._unsent = Outcome()
        self._columns: list[str] = []
        self._last_beat = 0.0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_unsent": Outcome(), "_columns": [], "_last_beat": 0.0}

    def transform(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        """Return the samples that a row becomes, or an event that says why it becomes none."""
        raise NotImplementedError

    def event_if_skippable(self, row_id: int | None, error: Exception) -> RowEvent | None:
        """Return an event if the row may be left out for this error, or None if the error must end the run."""
        raise NotImplementedError

    def run(self, rows: list[Row], ids: RowIds) -> Outcome:
        """Transform each row, and return the samples with their events."""
        outcome = Outcome()
        # One recording serves all the rows. So a video that fails is not tried again for the next row that names it.
        with self.recording_into(outcome) as record:
            for row, row_id in zip(rows, ids, strict=True):
                self.beat(ids, row_id)
                record.shared = {}
                result = self._transformed(row, row_id)
                events = take_events(row_id, record)
                if isinstance(result, RowEvent):
                    events = [result]
                else:
                    outcome.samples += [{**sample, ROW: row_id} for sample in result]
                outcome.events += events
        outcome.seconds, outcome.reads = record.durations, record.reads if self.purpose == "train" else []
        return outcome

    @contextlib.contextmanager
    def recording_into(self, outcome: Outcome) -> Iterator[Recording]:
        """Start a recording that adds to `outcome` what the map's record must say of each video."""
        with recording.record(self.purpose) as record:
            if not self.streams:
                record.fingerprints, record.remote_sizes = outcome.fingerprints, outcome.remote_sizes
            yield record

    def beat(self, ids: RowIds, row_id: int | None) -> None:
        """Write to the heartbeat which rows this worker holds, in case it is killed."""
        session = ReadingSession.current()
        if session.map_workers and (row_id == ids[0] or time.monotonic() - self._last_beat > _BEAT_S):
            self._last_beat = time.monotonic()
            memory = psutil.Process().memory_info().rss
            activity = Activity(first_row=ids[0], last_row=ids[-1], row=row_id, row_count=len(ids), memory=memory)
            session.heartbeat.begin(activity)

    def _transformed(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        try:
            return self.transform(row, row_id)
        except Exception as error:
            if (event := self.event_if_skippable(row_id, error)) is None:
                raise RowFailure(row_id, places.without_secrets(repr(error))) from error
            return event

    def outcome_of(self, batch: Mapping[str, Any]) -> Outcome:
        """Run the map on a batch of columns, and return its outcome."""
        rows = rows_of(batch)
        return self.run(rows, [row.pop(ROW, None) for row in rows])

    def __call__(self, batch: Mapping[str, Any], **_: object) -> Columns:
        if self.streams:
            samples = self._stream_columns(rows_of(batch))
        else:
            outcome = self.outcome_of(batch)
            ReadingSession.current().heartbeat.begin()
            samples = columns_of(outcome.samples)
            if ROW in batch:
                self._attach_record(outcome, samples)
            else:
                samples.pop(ROW, None)
        self._columns = list(samples) or self._columns
        return samples or {name: [] for name in self._columns or [ROW]}

    def _stream_columns(self, rows: list[Row]) -> Columns:
        if not self.keeps_ids:
            return columns_of([sample for sample, _ in self.streamed(rows)])
        samples = []
        for row in rows:
            made = self.streamed([row])
            row_id = made[0][1][0].row if made else None
            samples += [sample if row_id is None else {**sample, ROW: row_id} for sample, _ in made]
        return columns_of(samples)

    def streamed(self, rows: list[Row]) -> list[Made]:
        """Return the samples of some rows of a stream, and put their events in the event queue."""
        rows = [dict(row) for row in rows]
        excerpts = [RowExcerpt.take(row) for row in rows]
        try:
            outcome = self.run(rows, list(range(len(rows))))  # by position, since a row may have no id
        except RowFailure as failure:
            excerpt, cause = excerpts[failure.args[0]], failure.args[1]
            raise RowFailure(excerpt.row, f"{cause}. The row starts {excerpt.excerpt!r}") from failure
        unseen = dict(enumerate(excerpts))
        made = []
        for sample in outcome.samples:
            held = sample.pop(ROW)
            made.append((sample, [unseen.pop(at) for at in (held if type(held) is list else [held]) if at in unseen]))
        lost = {event.row for event in outcome.events if event.action in NOT_TRAINED}
        outcome.events += [RowEvent(at, "dropped", INVALID, "no sample holds it") for at in unseen if at not in lost]
        events = [event if event.row is None else excerpts[event.row].about(event) for event in outcome.events]
        self._event_queue.add(events, outcome.reads)
        return made

    def _attach_record(self, outcome: Outcome, samples: Columns) -> None:
        unsent = self._unsent
        unsent.events += outcome.events
        unsent.seconds.update(outcome.seconds)
        unsent.fingerprints.update(outcome.fingerprints)
        if not samples:
            return
        videos = [*unsent.seconds, *(event.media for event in unsent.events if event.media)]
        # A server is not asked again for a size that it has just given.
        sizes = {**self._sizes_of(name for name in videos if name not in outcome.remote_sizes), **outcome.remote_sizes}
        session = ReadingSession.current()
        record = MapRecord(unsent.events, list(unsent.seconds.values()), sizes, session.id, list(unsent.fingerprints))
        samples[RECORD] = [record.to_json()] + [""] * (len(outcome.samples) - 1)
        self._unsent = Outcome()

    def is_stale(self, record: MapRecord) -> bool:
        """Return whether a row of a cached batch might have a different result now."""
        if record.session == ReadingSession.current().id:
            return False
        if any(event.fault == "passing" for event in record.events):
            return True
        return self._sizes_of(record.sizes) != record.sizes

    def _sizes_of(self, videos: Iterable[str]) -> dict[str, list[int]]:
        names = list(dict.fromkeys(videos))
        if not any(map(places.is_url_or_reference, [self.media_root, *names])):
            return {name: self._sizes(name) for name in names}
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return dict(zip(names, pool.map(self._sizes, names), strict=True))

    def _sizes(self, video: str) -> list[int]:
        """Return a video's sizes in each place where it may be. Change times would differ between the nodes' copies."""
        under_root = video if places.is_url_or_reference(video) else os.path.join(self.media_root, video)
        sizes = []
        for path in dict.fromkeys([video, under_root]):
            with contextlib.suppress(OSError, ValueError):
                sizes += recording.sizes_of(path)
        return sizes

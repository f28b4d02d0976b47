"""Runs a dataset map from the main process: watches its workers, and accounts for every row that went in."""

import functools
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

import numpy as np

from trainfeed.errors import DataError
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.preprocessing.row_map import RECORD, MapRecord, Outcome, RowFailure, RowMap
from trainfeed.rows.row_ids import ROW, Ids, RowCatalog, SampleRowIds, column, has_ids
from trainfeed.runtime import console, machine, packages, patching
from trainfeed.runtime.heartbeat import Activity
from trainfeed.runtime.patching import Original
from trainfeed.runtime.session import Session

if TYPE_CHECKING:
    from datasets import Dataset

# Makes the framework map the dataset with the row map, ignoring its cache if asked. Returns None if no row is left.
Mapper = Callable[[bool], "Dataset | None"]
# While this holds a list, a map that leaves no row adds its error there, and loading goes on to the other splits.
EMPTY_MAPS: ContextVar[list[DataError] | None] = ContextVar("empty_maps", default=None)
_EXPLAINED = 10
_WEB = re.compile(r"(https?|ftp)://", re.IGNORECASE)
_THREAD_SETTERS = {"torch": "set_num_threads", "cv2": "setNumThreads", "pyarrow": "set_cpu_count"}


@dataclass
class _Mapped:
    dataset: "Dataset | None"
    records: list[MapRecord]
    # A record is stored on a row that was kept, so a worker's last rows can lack one. They are tried again here.
    unrecorded: Outcome


@dataclass
class TracedMap:
    """Runs one of the framework's maps with a `RowMap`, and adds what happened to the rows to `provenance`."""

    session: Session
    row_map: RowMap
    provenance: Provenance
    workers: int | None
    workers_setting: str  # the framework's name for that number
    events_recur: bool = False  # training encodes each row again, and records its cuts and damage then
    any_rank: Callable[[bool], bool] = bool  # where all ranks must redo a map together

    def run(self, dataset: "Dataset", mapper: Mapper) -> "Dataset":
        """Return the mapped dataset. Map it again if the cached result is out of date."""
        if not has_ids(dataset):
            return mapper(False)
        before = SampleRowIds.read(self.provenance.catalog, dataset)
        mapped = self._attempt(dataset, before, mapper, ignore_cache=False)
        checks_cache = self.session.world.local_rank == 0  # the others read the cache that it leaves
        if self.any_rank(checks_cache and self._is_stale(dataset, before, mapped)):
            console.say("A row's media have changed since the dataset was cached. Mapping it again.")
            mapped = self._attempt(dataset, before, mapper, ignore_cache=True)
        if mapped.dataset is None:
            return self._no_row_is_left(dataset, mapped.unrecorded.events)

        events = [event for record in mapped.records for event in record.events]
        events += [event for event in mapped.unrecorded.events if event.action == "dropped"]
        # These failed in the map and no longer do. The next start maps them again. A pack has a list of ids.
        recovered = dict.fromkeys(int(row) for sample in mapped.unrecorded.samples for row in np.ravel(sample[ROW]))
        events += [RowEvent(row, "dropped", "unreadable while the dataset was mapped", bad=True) for row in recovered]
        self.provenance.events += [event for event in events if event.action == "dropped" or not self.events_recur]
        seconds = [length for record in mapped.records for length in record.seconds]
        self.provenance.video_seconds.append(np.array(seconds, np.float32))
        if self.row_map.trains_its_tokens and (reader := ReadingSession.current().reader):
            reader.tokenized.add(each for record in mapped.records for each in record.fingerprints)
        self.provenance.record_spread(before, SampleRowIds.read(self.provenance.catalog, mapped.dataset))
        return mapped.dataset.remove_columns(RECORD)

    def _no_row_is_left(self, dataset: "Dataset", events: list[RowEvent]) -> "Dataset":
        """Raise an error that says why. Under `EMPTY_MAPS`, record it and return an empty dataset instead."""
        reasons = map(self.provenance.catalog.describe, events[:_EXPLAINED])
        listed = "".join(f"\n  {console.plain(reason)}" for reason in reasons)
        error = DataError(f"None of the dataset's {len(dataset):,} rows can be used. The first:{listed}")
        if (errors := EMPTY_MAPS.get()) is None:
            raise error
        errors.append(error)
        self.provenance.events += events
        return dataset.select([])

    def _is_stale(self, dataset: "Dataset", before: SampleRowIds, mapped: _Mapped) -> bool:
        if mapped.unrecorded.samples or any(map(self.row_map.is_stale, mapped.records)):
            return True
        # A record leaves out a URL's signature and password, so only the row itself can ask the server again.
        events = [event for record in mapped.records if record.session != self.session.id for event in record.events]
        lost = [event.row for event in events if event.action == "dropped" and _WEB.match(event.media or "")]
        positions = np.flatnonzero(np.isin(before.ids, np.array(lost, np.int64))).tolist()
        return any(self.row_map.outcome_of(dataset[at : at + 1]).samples for at in positions)

    def _attempt(self, dataset: "Dataset", before: SampleRowIds, mapper: Mapper, ignore_cache: bool) -> _Mapped:
        try:
            with watching_workers(self.session, self.workers, before.catalog, self.workers_setting):
                result = mapper(ignore_cache)
            if result is None or not has_ids(result) or not len(result):
                return _Mapped(None, [], self._try_again(dataset, np.arange(len(dataset))))
            records = _records_in(result)
            with_events = [event.row for record in records for event in record.events if event.row is not None]
            accounted = np.union1d(SampleRowIds.read(before.catalog, result).ids, np.array(with_events, np.int64))
            return _Mapped(result, records, self._try_again(dataset, np.flatnonzero(~np.isin(before.ids, accounted))))
        except RowFailure as failure:
            row, cause = failure.args
            raise DataError(f"Cannot preprocess {before.catalog.name(row)}: {cause}") from failure

    def _try_again(self, dataset: "Dataset", positions: Ids) -> Outcome:
        if len(positions) == len(dataset) and EMPTY_MAPS.get() is None:
            positions = positions[:_EXPLAINED]  # when no row is left, a few show why
        outcome = Outcome()
        for position in positions.tolist():
            alone = self.row_map.outcome_of(dataset[position : position + 1])
            outcome.samples += alone.samples
            outcome.events += alone.events
        return outcome


def _records_in(dataset: "Dataset") -> list[MapRecord]:
    import pyarrow.compute as pc

    texts = column(dataset, RECORD)
    return [MapRecord.from_json(text.as_py()) for text in texts.filter(pc.not_equal(texts, ""))]


def _run_as_worker(session: Session, count: int, process: BaseProcess) -> None:
    """Run a worker with one thread. Otherwise each library sizes its thread pool to all cores, in every worker."""
    session.map_workers = count
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for module, setter in _THREAD_SETTERS.items():
        if module in sys.modules:
            getattr(sys.modules[module], setter)(1)  # not this worker's share: OpenMP's pool does not survive the fork
    type(process).run(process)


@contextmanager
def watching_workers(session: Session, count: int | None, catalog: RowCatalog, setting: str) -> Iterator[None]:
    """Watch a map of `count` workers, and explain a killed one. `setting` is the framework's name for `count`."""
    started: list[BaseProcess] = []

    def start(original: Original, process: BaseProcess, /) -> None:
        # The session goes with the process, and not with the map's function, whose pickle is the cache key.
        vars(process)["run"] = functools.partial(_run_as_worker, session, count or 1, process)
        started.append(process)
        original(process)

    session.heartbeat.forget_the_dead()
    processes = packages.module("multiprocess.process").BaseProcess  # the library that `datasets` maps with
    try:
        with patching.wrapped(processes, "start", start):
            yield
    except RuntimeError as error:
        # `datasets` has no type for a dead worker, but this is the only error that its function raises itself.
        if traceback.extract_tb(error.__traceback__)[-1].name != "iflatmap_unordered":
            raise
        # Once one has died, the pool ends the others.
        killed = {process.pid for process in started if process.exitcode not in (None, 0, -signal.SIGTERM)}
        last_activities = [last for last in session.heartbeat.activities() if last.pid in killed and last.row_count]
        held = " ".join(_describe(last, catalog) for last in last_activities)
        raise DataError(
            f"A worker of the dataset map was killed, most likely for memory. {held} "
            f"{machine.free_memory() / 2**30:.1f} GiB are free now, for {count} workers. Lower {setting}, "
            "or look at that row's media."
        ) from error


def _describe(last: Activity, catalog: RowCatalog) -> str:
    video = f", video {last.video!r}" if last.video else ""
    return (
        f"It held {last.row_count:,} rows, from {catalog.name(last.first_row)} to {catalog.name(last.last_row)}, "
        f"and was last seen at {catalog.name(last.row)}{video}, using {last.memory / 2**30:.1f} GiB."
    )

"""Batches and collates a stream inside the loader's workers."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset, get_worker_info

from trainfeed.errors import DataError
from trainfeed.loader import fillers
from trainfeed.loader.fillers import Batch, Collate, Sample
from trainfeed.loader.metadata import BatchMetadata, contents_of
from trainfeed.reading import recording
from trainfeed.rows import video_names
from trainfeed.rows.events import RowEvent, take_events
from trainfeed.rows.preprocessing.row_map import RowFailure
from trainfeed.rows.preprocessing.streamed import Stream, StreamedSample, StreamPosition
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.rows.row_ids import RowCatalog, RowExcerpt, digest
from trainfeed.runtime.session import Session

DROP_LAST = "drop_last"


@dataclass
class WorkerPosition:
    """Records how far each worker of one reading process has come. The field names are stored in checkpoints."""

    marks: dict[int, StreamPosition | None] = field(default_factory=dict)  # by worker; None once it has ended
    next_worker: int = 0

    def move(self, worker: int, position: StreamPosition | None) -> None:
        self.marks[worker] = position
        self.next_worker = worker + 1


@dataclass
class StreamBatchInfo:
    """Holds what a worker sends with a batch, or in place of one."""

    worker: int
    position: StreamPosition | None  # None once the worker has ended
    counts_as_batch: bool = False  # it stands for one rank's batch, even if none of its rows can be used
    metadata: BatchMetadata = field(default_factory=BatchMetadata)
    excerpts: list[RowExcerpt] = field(default_factory=list)  # of the rows in the batch
    map_events: list[RowEvent] = field(default_factory=list)  # every rank that reads the whole stream has these
    digest: int = 0  # of the rows of all ranks' slices


@dataclass
class StreamBatches(IterableDataset):
    """Yields one worker's collated batches, without their bad rows, each with its `StreamBatchInfo`."""

    session: Session  # first, so that a spawned worker opens it before it unpickles the rest
    stream: Stream
    catalog: RowCatalog
    collate: Collate
    keep_rows: Callable[[Sample, Sequence[int]], Sample]  # see `Samples`
    batch_size: int
    slices: int  # the ranks that read these same rows
    own_slice: int
    can_mask: bool
    drop_last: bool
    fills_up: bool  # evaluation gathers the ranks' outputs, so their batches must be of one size
    drops_repeats: bool  # see `FaultTolerantCollator`
    start: WorkerPosition = field(default_factory=WorkerPosition)
    counts_only: bool = False  # nothing is collated or decoded

    def __iter__(self) -> Iterator[tuple[Batch, StreamBatchInfo | None]]:
        worker_info = get_worker_info()
        worker = worker_info.id if worker_info else 0
        if (position := self.start.marks.get(worker, StreamPosition())) is None:
            return
        if worker < self.start.next_worker:
            yield None, None  # the loader always starts with worker 0, so skip this worker's first turn
        self.stream.event_queue.take()  # left by the framework's look at the first rows
        samples, size = self.stream.samples(position, self.counts_only), self.batch_size * self.slices
        while True:
            started = time.perf_counter()
            group = self._next(samples, size)
            events, reads = self.stream.event_queue.take()
            own = group[self.own_slice * self.batch_size :][: self.batch_size]
            has_ended = len(group) < size
            info = StreamBatchInfo(worker, None if has_ended else group[-1].position, map_events=events)
            info.metadata.reads = reads
            info.counts_as_batch = bool(group) and not (has_ended and self.drop_last)
            info.digest = digest(_excerpts_of(group))
            batch = None
            if not info.counts_as_batch:
                info.metadata.events += [excerpt.event("dropped", DROP_LAST) for excerpt in _excerpts_of(own)]
            elif own and not self.counts_only:
                batch = self._build(own, info)
            info.metadata.build_s = time.perf_counter() - started
            yield batch, info
            if has_ended:
                return

    def _next(self, samples: Iterator[StreamedSample], count: int) -> list[StreamedSample]:
        event_queue = self.stream.event_queue
        event_queue.is_awaited = True
        try:
            with self.session.sharing_reads():  # ms-swift reads a stream's videos as it maps
                return list(itertools.islice(samples, count))
        except RowFailure as failure:
            row, cause = failure.args
            raise DataError(f"Cannot preprocess {self.catalog.name(row)}: {cause}") from failure
        finally:
            event_queue.is_awaited = False

    def _build(self, own: list[StreamedSample], info: StreamBatchInfo) -> Batch:
        metadata, usable = info.metadata, own
        size = self.batch_size if self.fills_up else len(own)
        with self.session.sharing_reads(), recording.record(share=not self.can_mask) as record:
            try:
                batch = self._filled(own, size)
            except Exception as error:
                if not is_a_bad_row(error):
                    raise
                usable = [kept for one in own if (kept := self._usable_part(one, metadata))]
                take_events(None, record)  # some are of rows that are not trained
                size = size if self.can_mask or self.fills_up else len(usable)
                batch = self._filled(usable, size) if usable else None
        metadata.reads += record.reads
        if batch is None:
            return None
        for event in take_events(None, record):  # the reader knows only the video
            naming = [one for one in usable if one.excerpts and event.video in _videos(one.sample)]
            metadata.events += [one.excerpts[0].about(event) for one in naming] or [event]
        info.excerpts = _excerpts_of(usable)
        metadata.samples, metadata.rows = len(usable), [excerpt.row for excerpt in info.excerpts]
        if self.can_mask:
            metadata.fillers = size - len(usable)
        else:
            metadata.repeats = size - len(usable)
            repeated = [excerpt.event("repeated", "evens out the ranks") for excerpt in usable[0].excerpts]
            metadata.events += repeated * metadata.repeats
        # On one rank the stock loader also gives a short last batch, so that one keeps its stock weight.
        metadata.is_short = self.drops_repeats and size < (self.batch_size if self.session.world.size > 1 else len(own))
        samples = [one.sample for one in usable]
        metadata.count_tokens(batch, samples)
        metadata.count_media(samples)
        metadata.contents = contents_of(samples, [one.excerpts for one in usable], (), batch)
        return batch

    def _filled(self, usable: list[StreamedSample], size: int) -> Batch:
        samples = [one.sample for one in usable]
        extras = list(range(len(samples), size))
        samples += [fillers.without_loss(samples[0]) if self.can_mask else samples[0] for _ in extras]
        batch = fillers.run_collator(self.collate, fillers.copies(samples))
        if extras and self.can_mask:
            fillers.remove_loss(batch, samples, extras)
        return batch

    def _usable_part(self, one: StreamedSample, metadata: BatchMetadata) -> StreamedSample | None:
        """Return a sample without its bad rows, or None if no row is left. The events go to `metadata`."""
        if (event := fillers.event_if_bad(self.collate, one.sample)) is None:
            return one
        if len(one.excerpts) > 1 and self._with_rows(one, [0]).sample is not None:
            good = [at for at in range(len(one.excerpts)) if self._usable_part(self._with_rows(one, [at]), metadata)]
            return self._with_rows(one, good) if good else None
        metadata.events += [excerpt.about(event) for excerpt in one.excerpts]
        return None

    def _with_rows(self, pack: StreamedSample, offsets: list[int]) -> StreamedSample:
        sample = self.keep_rows(pack.sample, offsets)
        return StreamedSample(sample, [pack.excerpts[at] for at in offsets], pack.position)


def _excerpts_of(samples: list[StreamedSample]) -> list[RowExcerpt]:
    return [excerpt for one in samples for excerpt in one.excerpts]


def _videos(sample: Sample) -> list[object]:
    videos = sample.get("videos") if isinstance(sample, Mapping) else None
    return [video_names.split_fit(video)[0] for video in videos] if isinstance(videos, list) else []

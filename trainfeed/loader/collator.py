"""Builds batches inside the loader's workers, with fillers in place of the rows that cannot be used."""

import dataclasses
import itertools
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from trainfeed.balance.lengths import FAILED, probe
from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch, Collate, FillerChooser, Sample, copies, remove_loss, without_loss
from trainfeed.loader.metadata import BatchMetadata, contents_of
from trainfeed.loader.sampler import BatchSlot, MergedBatch
from trainfeed.reading import recording
from trainfeed.reading.reader import display_name
from trainfeed.rows import video_names
from trainfeed.rows.events import IN_A_BAD_PACK, NOT_TRAINED, RowEvent, take_events
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.rows.row_ids import RowExcerpt, SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.heartbeat import Activity
from trainfeed.runtime.session import Session
from trainfeed.video.sources import places

_NAMED_ROWS = 8
# How long a batch waits for storage. It is less than the 30 minutes after which the other ranks give up by default.
OUTAGE_S = 600.0
# Rows that `find_bad_rows` has no time for are judged at the first evaluation, which saves before it stops the run.
_EARLY_CHECK_S = 60.0


class SlotDataset:
    """Replaces a loader's dataset, so that rows are fetched in the collator, where errors can be handled."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, slots: list[BatchSlot]) -> list[BatchSlot]:
        return slots


@dataclass
class FetchedSample:
    """One sample as it was fetched, with its usable rows and the events of its rows."""

    index: int
    sample: Sample = None  # None if nothing of it can be used
    rows: list[int] = field(default_factory=list)  # the ids in `sample`
    events: list[RowEvent] = field(default_factory=list)


@dataclass
class _Failures:
    """The rows and samples that have failed while one batch is built."""

    rows: dict[int | None, RowEvent] = field(default_factory=dict)
    samples: dict[int, list[RowEvent]] = field(default_factory=dict)  # those that have no usable row


class _StorageOutage(Exception):
    """No row of a batch can be read, and neither can the rows that a filler could be copied from."""


class _CollatorMetBadRow(Exception):
    """The collator met a bad row but cannot say which: LLaMA-Factory reads the media of a whole batch there."""

    def __init__(self, indices: list[int], error: Exception) -> None:
        self.indices = indices
        self.error = error


@dataclass(eq=False, repr=False)
class FaultTolerantCollator:
    """Replaces a loader's collator. It fetches and collates samples, and returns the batch with its metadata."""

    session: Session  # first, so that a spawned worker opens it before it unpickles the rest
    samples: Samples
    row_ids: SampleRowIds  # of `samples.base`
    collate: Collate
    can_mask: bool  # whether labels can switch a sample's loss off
    training: bool
    uint8: bool = False  # whether a batch may hold its pixels as uint8
    drops_repeats: bool = False  # leave a batch short where it would otherwise repeat a sample with its loss

    def __post_init__(self) -> None:
        self._has_media = self.samples.has_media
        self._filler_chooser = FillerChooser(self.samples)

    def ids(self, index: int) -> list[int]:
        """Return the ids of the rows in a sample."""
        return self.samples.rows(index, self.row_ids)

    def name(self, indices: list[int]) -> str:
        """Return the names of the first few rows in these samples, for a message."""
        rows = [row for index in indices for row in self.ids(index)]
        more = " and more" if len(rows) > _NAMED_ROWS else ""
        return ", ".join(map(self.row_ids.catalog.name, rows[:_NAMED_ROWS])) + more

    def describe(self, indices: list[int]) -> str:
        """Return the names of these samples' rows, and their modality."""
        modality = sorted({kind for index in indices for kind in self.samples.modality(index)})
        return f"{self.name(indices)} ({', '.join(modality) or 'text'})"

    def __call__(self, slots: list[BatchSlot], purpose: recording.Purpose = "train") -> tuple[Batch, BatchMetadata]:
        started, heartbeat = time.perf_counter(), self.session.heartbeat
        heartbeat.begin(Activity(samples=[slot.index for slot in slots], evaluating=not self.training))
        sharing = self.session.sharing_reads(hold_all=isinstance(slots, MergedBatch))
        with sharing, recording.record(purpose, not self.can_mask, self.uint8) as record:
            batch, metadata = self._build_through_outage(slots)
        if isinstance(slots, MergedBatch):
            metadata.trace_origins(slots.batches, batch)
            metadata.saved_batches = slots.saved_batches
        metadata.reads, metadata.build_s = record.reads, time.perf_counter() - started
        heartbeat.begin()
        return batch, metadata

    def _build_through_outage(self, slots: list[BatchSlot]) -> tuple[Batch, BatchMetadata]:
        """Build a batch. While nothing at all can be read, wait and try its own rows again."""
        started, has_waited = time.monotonic(), False
        while True:
            try:
                batch, metadata = self._build_around_bad_rows(slots)
            except _StorageOutage as outage:
                names, waited = self.name([slot.index for slot in slots]), time.monotonic() - started
                if waited > OUTAGE_S:
                    raise DataError(
                        f"No row could be read for {console.seconds(waited)}, so the run gives up at {names} "
                        f"({outage}). Resume it once the storage is back."
                    ) from None
                if not has_waited:
                    limit = console.seconds(OUTAGE_S)
                    console.say(f"No row can be read ({outage}). The run waits up to {limit}.", every_rank=True)
                has_waited = True
                time.sleep(min(self.session.settings.video_timeout, 1.0))
            else:
                # The storage may have come back after the batch's own rows were tried.
                if not (has_waited and any(event.fault == "passing" for event in metadata.events)):
                    return batch, metadata
                has_waited = False
            recording.current().failures.clear()

    def _build_around_bad_rows(self, slots: list[BatchSlot]) -> tuple[Batch, BatchMetadata]:
        failed = _Failures()
        while True:
            try:
                return self._build(slots, failed)
            except _CollatorMetBadRow as failure:
                trials = [self.try_alone(index) for index in dict.fromkeys(failure.indices)]
                lost = lost_rows(event for trial in trials for event in trial.events)
                if lost.keys() <= failed.rows.keys():
                    names = self.name(failure.indices)
                    raise DataError(f"The collator failed on {names}: {failure.error}") from failure.error
                failed.rows.update(lost)

    def _build(self, slots: list[BatchSlot], failed: _Failures) -> tuple[Batch, BatchMetadata]:
        fetched = [self._fetch_slot(slot, failed) for slot in slots]
        metadata = self._metadata_of(slots, fetched)
        trained = list(itertools.compress(fetched, metadata.real_slots))
        extras = [at for at, is_real in enumerate(metadata.real_slots) if not is_real]
        has_no_loss = self.can_mask or self.drops_repeats or metadata.zero_loss
        metadata.fillers, metadata.repeats = (len(extras), 0) if has_no_loss else (0, len(extras))
        if self.drops_repeats and trained and extras:
            fetched, extras, metadata.is_short = trained, [], True
        elif isinstance(slots, MergedBatch) and not trained:  # as many fillers as rows might not fit in memory
            fetched, extras = fetched[:1], [0]

        usable = [one for one in fetched if one.sample is not None]
        for at in extras:
            if fetched[at].sample is None:  # a copy from the same batch needs no storage
                original = next(iter(trained + usable), None) or self._filler_source(slots[at].index, failed)
                fetched[at] = dataclasses.replace(original)
            if self.can_mask:
                fetched[at].sample = without_loss(fetched[at].sample)
            elif not has_no_loss:
                reason = "stands in for a skipped row" if slots[at].role == "own" else "evens out the ranks"
                metadata.events += [RowEvent(row, "repeated", reason) for row in fetched[at].rows]

        batch, samples = self._collated(fetched), [one.sample for one in fetched]
        metadata.events += self._events_from_collation(trained)
        rows = [[RowExcerpt(row, None) for row in one.rows] for one in fetched]
        metadata.contents = contents_of(samples, rows, extras, batch)
        are_left_out = self.training and len(metadata.contents) < len(samples)
        metadata.count_tokens(batch, [one.sample for one in trained] if are_left_out else samples)
        metadata.count_labels(batch)
        self._count_media(metadata, trained)
        if extras and self.can_mask:
            remove_loss(batch, samples, extras)
        return batch, metadata

    def _count_media(self, metadata: BatchMetadata, trained: list[FetchedSample]) -> None:
        """Count the media in the samples and in the dataset's columns, since an encoded sample no longer names them."""
        metadata.count_media([one.sample for one in trained])
        members = [(one, position) for one in trained for position in self.samples.members(one.index)]
        used = [position for one, position in members if set(self.row_ids.of(position)) <= set(one.rows)]
        metadata.videos = max(metadata.videos, self.samples.count("videos", used))
        metadata.images = max(metadata.images, self.samples.count("images", used))

    def _metadata_of(self, slots: list[BatchSlot], fetched: list[FetchedSample]) -> BatchMetadata:
        metadata, has_padding = BatchMetadata(), False
        for slot, one in zip(slots, fetched, strict=True):
            metadata.real_slots.append(slot.role == "own" and one.sample is not None)
            if slot.role == "own":
                metadata.indices.append(slot.index)
                metadata.rows += one.rows
                metadata.events += one.events
                metadata.recovered += [row for row in one.rows if any(event.row == row for event in slot.failures)]
            has_padding |= slot.role == "padding" and one.sample is not None
        metadata.samples = sum(metadata.real_slots)
        metadata.zero_loss = not metadata.samples and (self.can_mask or self.drops_repeats or not has_padding)
        return metadata

    def _fetch_slot(self, slot: BatchSlot, failed: _Failures) -> FetchedSample:
        sure_to_fail = {event.row: event for event in slot.failures if event.still_holds()}
        fetched = self._fetch(slot.index, {**sure_to_fail, **failed.rows}, slot.done)
        failed.rows.update(lost_rows(fetched.events))
        if fetched.sample is None:
            failed.samples[slot.index] = fetched.events
        return fetched

    def _fetch(
        self, index: int, sure_to_fail: dict[int | None, RowEvent], left_out: Collection[int] = ()
    ) -> FetchedSample:
        """Fetch a sample, without its rows that are sure to fail and those at the positions `left_out`."""
        fetched, members, offsets = FetchedSample(index), [], itertools.count()
        if self._has_media:
            self.session.heartbeat.at_samples([index])
        for position in self.samples.members(index):
            held = self.row_ids.of(position)
            wanted = [at for at in range(len(held)) if next(offsets) not in left_out]
            fetched.events += [sure_to_fail[held[at]] for at in wanted if held[at] in sure_to_fail]
            kept = [at for at in wanted if held[at] not in sure_to_fail]
            rows = [held[at] for at in kept]
            if held and not rows:
                continue
            try:
                member = self.samples.fetch(position)
            except Exception as error:
                take_events(None, recording.current())  # they are of a row that is not trained
                fetched.events += self._skip_events(rows, error, index)
                continue
            if len(rows) < len(held) and (member := self.samples.keep_rows(member, kept)) is None:
                fetched.events += [RowEvent(row, "skipped", IN_A_BAD_PACK) for row in rows]
                continue
            members.append(member)
            fetched.rows += rows
            fetched.events += take_events(rows[0] if rows else None, recording.current())
        if members:
            fetched.sample = members if self.samples.packed else members[0]
        return fetched

    def _skip_events(self, rows: list[int], error: Exception, index: int) -> list[RowEvent]:
        events = [event for row in rows if (event := self.samples.event_if_skippable(row, error))]
        if not events:
            raise DataError(f"Cannot load {self.name([index])}: {places.without_secrets(repr(error))}") from error
        return events

    def _collated(self, fetched: list[FetchedSample]) -> Batch:
        indices = [one.index for one in fetched]
        if self._has_media:
            self.session.heartbeat.at_samples(indices)
        try:
            return self.collate(copies([one.sample for one in fetched]))
        except Exception as error:
            take_events(None, recording.current())
            if is_a_bad_row(error):
                raise _CollatorMetBadRow(indices, error) from error
            cause = places.without_secrets(repr(error))
            raise DataError(f"The collator failed on {self.name(indices)}: {cause}.") from error

    def _events_from_collation(self, fetched: list[FetchedSample]) -> list[RowEvent]:
        """Return the reader's events, each given to the rows that name its video. The reader knows only the video."""
        events = []
        for event in take_events(None, recording.current()):
            for position in (position for one in fetched for position in self.samples.members(one.index)):
                videos = [video_names.split_fit(video)[0] for video in self.samples.videos(position)]
                if event.video in [display_name(video) for video in videos if isinstance(video, str)]:
                    events.append(dataclasses.replace(event, row=self.row_ids.of(position)[0]))
        return events

    def try_alone(self, index: int, left_out: Collection[int] = ()) -> FetchedSample:
        """Fetch and collate one sample, to learn which of its rows can be used."""
        fetched = self._fetch(index, {}, left_out)
        if fetched.sample is None:
            return fetched
        try:
            self._collated([fetched])
        except _CollatorMetBadRow as failure:
            if len(fetched.rows) > 1 and self.samples.can_split_packs:
                return self._try_each_row(index)
            events = self._skip_events(fetched.rows, failure.error, index)
            # Which row of such a pack is bad is not known, so it counts toward the limit once.
            events[1:] = [dataclasses.replace(event, bad=False) for event in events[1:]]
            return FetchedSample(index, events=events)
        fetched.events += self._events_from_collation([fetched])
        return fetched

    def _try_each_row(self, index: int) -> FetchedSample:
        offsets = set(range(len(self.ids(index))))
        events = [event for at in sorted(offsets) for event in self.try_alone(index, offsets - {at}).events]
        return dataclasses.replace(self._fetch(index, lost_rows(events)), events=events)

    def _filler_source(self, index: int, failed: _Failures) -> FetchedSample:
        def trial(candidate: int) -> list[RowEvent] | None:
            tried = self.try_alone(candidate)
            failed.rows.update(lost_rows(tried.events))
            return tried.events if tried.sample is None else None

        while (chosen := self._filler_chooser.choose(index, failed.samples, trial)) is not None:
            fetched = self._fetch_slot(BatchSlot(chosen), failed)
            if fetched.sample is not None:  # or else it has gone bad since it was chosen
                return fetched
        if transient := [event for event in failed.rows.values() if event.fault == "passing"]:
            raise _StorageOutage(transient[0].why)
        cause = failed.samples[index][0].why
        raise DataError(f"No usable row was found as a filler for {self.name([index])} ({cause}).")


def lost_rows(events: Iterable[RowEvent]) -> dict[int | None, RowEvent]:
    """Return the events that drop or skip a row, by row id."""
    return {event.row: event for event in events if event.action in NOT_TRAINED}


def find_bad_rows(session: Session, world: World, samples: Samples, row_ids: SampleRowIds) -> list[RowEvent]:
    """Open each row's media without decoding, and return an event for each bad row. This is a collective.

    It is for a lazily encoded evaluation set, which training may reach only hours later.
    """
    console.say(f"Checking the media of {console.count(len(samples.dataset), 'evaluation row')}.")
    own = np.arange(len(samples.dataset))[world.rank :: world.size]
    suspects = own[probe(session, samples, own, _EARLY_CHECK_S) == FAILED] if len(own) else own
    collator = FaultTolerantCollator(session, samples, row_ids, lambda _: None, can_mask=True, training=False)

    def judge() -> list[RowEvent]:
        with recording.record("count"):
            return [event for index in suspects.tolist() for event in collator.try_alone(index).events if event.bad]

    return world.all_gather_list(world.run_and_share_errors(judge))

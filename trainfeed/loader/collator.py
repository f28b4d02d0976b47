"""Builds batches inside the loader's workers, with fillers in place of the rows that cannot be used."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch, FillerChooser, Sample, remove_loss, without_loss
from trainfeed.loader.metadata import BatchMetadata, contents_of
from trainfeed.loader.sampler import BatchSlot
from trainfeed.reading import recording
from trainfeed.reading.reader import display_name
from trainfeed.rows.columns import fitted_names
from trainfeed.rows.events import IN_A_BAD_PACK, LOSING, RowEvent, take_events
from trainfeed.rows.excerpts import RowExcerpt
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console
from trainfeed.runtime.heartbeat import Activity
from trainfeed.runtime.session import Session
from trainfeed.video.sources import places

Collate = Callable[[list[Sample]], Batch]
_NAMED_ROWS = 8
# How long a batch waits for storage. It is less than the 30 minutes after which the other ranks give up by default.
OUTAGE_S = 600.0


class SlotDataset:
    """Takes the place of a loader's dataset, so that rows are fetched by the builder, where errors can be handled."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, slots: list[BatchSlot]) -> list[BatchSlot]:
        return slots


@dataclass
class FetchedSample:
    index: int
    sample: Sample = None  # None if nothing of it can be used
    rows: list[int] = field(default_factory=list)  # the ids in `sample`
    notes: list[RowEvent] = field(default_factory=list)


@dataclass
class _Failures:
    """What has failed while one batch is built."""

    rows: dict[int | None, RowEvent] = field(default_factory=dict)
    samples: dict[int, list[RowEvent]] = field(default_factory=dict)  # those that have no usable row


class _StorageIsAway(Exception):
    """No row of a batch can be read, and neither can the rows that could stand in for them."""


class _CollatorMetBadRow(Exception):
    """LLaMA-Factory reads a whole batch's media in its collator, which cannot say whose they were."""

    def __init__(self, indices: list[int], error: Exception) -> None:
        self.indices = indices
        self.error = error


class FaultTolerantCollator:
    """Takes the place of a loader's collator.

    With `can_mask`, labels can switch a sample's loss off. With `light`, a batch may hold `LightPixels`.
    With `drops_repeats`, a batch is left short where it would otherwise repeat a sample with its loss.
    """

    def __init__(
        self,
        session: Session,
        samples: Samples,
        origins: SampleRowIds,
        collate: Collate,
        can_mask: bool,
        training: bool,
        light: bool = False,
        drops_repeats: bool = False,
    ) -> None:
        self._session = session  # first, so that a spawned worker opens it before it unpickles the rest
        self.samples = samples
        self.origins = origins  # of `samples.base`
        self._collate, self._can_mask, self._training = collate, can_mask, training
        self.light, self.drops_repeats = light, drops_repeats
        self._has_media = samples.has_media
        self._stand_ins = FillerChooser(samples)

    def ids(self, index: int) -> list[int]:
        return self.samples.rows(index, self.origins)

    def name(self, indices: list[int]) -> str:
        rows = [row for index in indices for row in self.ids(index)]
        more = " and more" if len(rows) > _NAMED_ROWS else ""
        return ", ".join(map(self.origins.catalog.name, rows[:_NAMED_ROWS])) + more

    def describe(self, indices: list[int]) -> str:
        """The rows and their modality."""
        modality = sorted({kind for index in indices for kind in self.samples.modality(index)})
        return f"{self.name(indices)} ({', '.join(modality) or 'text'})"

    def __call__(self, slots: list[BatchSlot], purpose: recording.Purpose = "train") -> tuple[Batch, BatchMetadata]:
        started, heartbeat = time.perf_counter(), self._session.heartbeat
        heartbeat.begin(Activity(samples=[slot.index for slot in slots], evaluating=not self._training))
        with self._session.sharing_reads(), recording.record(purpose, not self._can_mask, self.light) as record:
            batch, tag = self._build_through_outage(slots)
        tag.reads, tag.build_s = record.reads, time.perf_counter() - started
        heartbeat.begin()
        return batch, tag

    def _build_through_outage(self, slots: list[BatchSlot]) -> tuple[Batch, BatchMetadata]:
        """Build a batch. While nothing at all can be read, wait and try its own rows again."""
        started, has_waited = time.monotonic(), False
        while True:
            try:
                batch, tag = self._build_around_bad_rows(slots)
            except _StorageIsAway as away:
                names, waited = self.name([slot.index for slot in slots]), time.monotonic() - started
                if waited > OUTAGE_S:
                    raise DataError(
                        f"No row could be read for {console.seconds(waited)}, so the run gives up at {names} "
                        f"({away}). Resume it once the storage is back."
                    ) from None
                if not has_waited:
                    limit = console.seconds(OUTAGE_S)
                    console.say(f"No row can be read ({away}). The run waits up to {limit}.", every_rank=True)
                has_waited = True
                time.sleep(min(self._session.settings.video_timeout, 1.0))
            else:
                # The storage may have come back after the batch's own rows were tried.
                if not (has_waited and any(note.fault == "passing" for note in tag.notes)):
                    return batch, tag
                has_waited = False
            recording.current().failures.clear()

    def _build_around_bad_rows(self, slots: list[BatchSlot]) -> tuple[Batch, BatchMetadata]:
        failed = _Failures()
        while True:
            try:
                return self._build(slots, failed)
            except _CollatorMetBadRow as failure:
                trials = [self.try_alone(index) for index in dict.fromkeys(failure.indices)]
                lost = {note.row: note for trial in trials for note in trial.notes if note.action in LOSING}
                if lost.keys() <= failed.rows.keys():
                    raise DataError(
                        f"The collator failed on {self.name(failure.indices)}: {failure.error}"
                    ) from failure.error
                failed.rows.update(lost)

    def _build(self, slots: list[BatchSlot], failed: _Failures) -> tuple[Batch, BatchMetadata]:
        fetched = [self._fetch_slot(slot, failed) for slot in slots]
        tag = self._tag(slots, fetched)
        trained = list(itertools.compress(fetched, tag.real_slots))
        extras = [at for at, is_real in enumerate(tag.real_slots) if not is_real]
        has_no_loss = self._can_mask or self.drops_repeats or tag.zero_loss
        tag.fillers, tag.repeats = (len(extras), 0) if has_no_loss else (0, len(extras))
        if self.drops_repeats and trained and extras:
            fetched, extras, tag.is_short = trained, [], True

        usable = [one for one in fetched if one.sample is not None]
        for at in extras:
            if fetched[at].sample is None:  # a copy from the same batch needs no storage
                twin = next(iter(trained + usable), None) or self._stand_in(slots[at].index, failed)
                fetched[at] = dataclasses.replace(twin)
            if self._can_mask:
                fetched[at].sample = without_loss(fetched[at].sample)
            elif not has_no_loss:
                reason = "stands in for a skipped row" if slots[at].role == "turn" else "evens out the ranks"
                tag.notes += [RowEvent(row, "repeated", reason) for row in fetched[at].rows]

        batch, samples = self._collated(fetched), [one.sample for one in fetched]
        tag.notes += self._notes_from_collation(trained)
        rows = [[RowExcerpt(row, None) for row in one.rows] for one in fetched]
        tag.contents = contents_of(samples, rows, extras, batch)
        are_left_out = self._training and len(tag.contents) < len(samples)
        tag.count_tokens(batch, [one.sample for one in trained] if are_left_out else samples)
        self._count_media(tag, trained)
        if extras and self._can_mask:
            remove_loss(batch, samples, extras)
        return batch, tag

    def _count_media(self, tag: BatchMetadata, trained: list[FetchedSample]) -> None:
        """An encoded sample no longer names its media, so the dataset's own columns are counted too."""
        tag.count_media([one.sample for one in trained])
        members = [(one, position) for one in trained for position in self.samples.members(one.index)]
        used = [position for one, position in members if set(self.origins.of(position)) <= set(one.rows)]
        tag.videos = max(tag.videos, self.samples.count("videos", used))
        tag.images = max(tag.images, self.samples.count("images", used))

    def _tag(self, slots: list[BatchSlot], fetched: list[FetchedSample]) -> BatchMetadata:
        tag, has_padding = BatchMetadata(), False
        for slot, one in zip(slots, fetched, strict=True):
            tag.real_slots.append(slot.role == "turn" and one.sample is not None)
            if slot.role == "turn":
                tag.indices.append(slot.index)
                tag.rows += one.rows
                tag.notes += one.notes
                tag.recovered += [row for row in one.rows if any(note.row == row for note in slot.failures)]
            has_padding |= slot.role == "padding" and one.sample is not None
        tag.samples = sum(tag.real_slots)
        tag.zero_loss = not tag.samples and (self._can_mask or self.drops_repeats or not has_padding)
        return tag

    def _fetch_slot(self, slot: BatchSlot, failed: _Failures) -> FetchedSample:
        sure_to_fail = {note.row: note for note in slot.failures if note.still_holds()}
        fetched = self._fetch(slot.index, {**sure_to_fail, **failed.rows}, slot.done)
        failed.rows.update({note.row: note for note in fetched.notes if note.action in LOSING})
        if fetched.sample is None:
            failed.samples[slot.index] = fetched.notes
        return fetched

    def _fetch(
        self, index: int, sure_to_fail: dict[int | None, RowEvent], left_out: Collection[int] = ()
    ) -> FetchedSample:
        """Fetch a sample, without its rows that are sure to fail, and without those at the places `left_out`."""
        fetched, members, places = FetchedSample(index), [], itertools.count()
        if self._has_media:
            self._session.heartbeat.at_samples([index])
        for position in self.samples.members(index):
            held = self.origins.of(position)
            wanted = [at for at in range(len(held)) if next(places) not in left_out]
            fetched.notes += [sure_to_fail[held[at]] for at in wanted if held[at] in sure_to_fail]
            kept = [at for at in wanted if held[at] not in sure_to_fail]
            rows = [held[at] for at in kept]
            if held and not rows:
                continue
            try:
                member = self.samples.fetch(position)
            except Exception as error:
                take_events(None, recording.current())  # they are of a row that is not trained
                fetched.notes += self._skip_events(rows, error, index)
                continue
            if len(rows) < len(held) and (member := self.samples.keep_rows(member, kept)) is None:
                fetched.notes += [RowEvent(row, "skipped", IN_A_BAD_PACK) for row in rows]
                continue
            members.append(member)
            fetched.rows += rows
            fetched.notes += take_events(rows[0] if rows else None, recording.current())
        if members:
            fetched.sample = members if self.samples.packed else members[0]
        return fetched

    def _skip_events(self, rows: list[int], error: Exception, index: int) -> list[RowEvent]:
        notes = [note for row in rows if (note := self.samples.event_if_skippable(row, error))]
        if not notes:
            raise DataError(f"Cannot load {self.name([index])}: {places.scrubbed(repr(error))}") from error
        return notes

    def _collated(self, fetched: list[FetchedSample]) -> Batch:
        indices = [one.index for one in fetched]
        if self._has_media:
            self._session.heartbeat.at_samples(indices)
        try:
            # Copies: collators change their samples, and `remove_loss` still needs the lengths.
            return self._collate([dict(one.sample) if type(one.sample) is dict else one.sample for one in fetched])
        except Exception as error:
            take_events(None, recording.current())
            if is_a_bad_row(error):
                raise _CollatorMetBadRow(indices, error) from error
            cause = places.scrubbed(repr(error))
            raise DataError(f"The collator failed on {self.name(indices)}: {cause}.") from error

    def _notes_from_collation(self, fetched: list[FetchedSample]) -> list[RowEvent]:
        """The reader knows only the video. Each note goes to the rows that name it."""
        notes = []
        for note in take_events(None, recording.current()):
            for position in (position for one in fetched for position in self.samples.members(one.index)):
                videos = [fitted_names.split(video)[0] for video in self.samples.videos(position)]
                if note.video in [display_name(video) for video in videos if isinstance(video, str)]:
                    notes.append(dataclasses.replace(note, row=self.origins.of(position)[0]))
        return notes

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
            notes = self._skip_events(fetched.rows, failure.error, index)
            # Which row of such a pack is bad is not known, so it counts toward the limit once.
            return FetchedSample(index, notes=notes[:1] + [dataclasses.replace(note, bad=False) for note in notes[1:]])
        fetched.notes += self._notes_from_collation([fetched])
        return fetched

    def _try_each_row(self, index: int) -> FetchedSample:
        places = set(range(len(self.ids(index))))
        notes = [note for place in sorted(places) for note in self.try_alone(index, places - {place}).notes]
        fetched = self._fetch(index, {note.row: note for note in notes if note.action in LOSING})
        return dataclasses.replace(fetched, notes=notes)

    def _stand_in(self, index: int, failed: _Failures) -> FetchedSample:
        def trial(candidate: int) -> list[RowEvent] | None:
            tried = self.try_alone(candidate)
            failed.rows.update({note.row: note for note in tried.notes if note.action in LOSING})
            return tried.notes if tried.sample is None else None

        while (chosen := self._stand_ins.choose(index, failed.samples, trial)) is not None:
            fetched = self._fetch_slot(BatchSlot(chosen), failed)
            if fetched.sample is not None:  # or else it has gone bad since it was chosen
                return fetched
        if transient := [note for note in failed.rows.values() if note.fault == "passing"]:
            raise _StorageIsAway(transient[0].why)
        cause = failed.samples[index][0].why
        raise DataError(f"No usable row was found to stand in for {self.name([index])} ({cause}).")

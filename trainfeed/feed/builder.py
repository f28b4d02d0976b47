"""Builds batches inside the loader's workers, with fillers in place of the rows that cannot be used."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trainfeed.errors import DataError
from trainfeed.feed.contents import contents_of
from trainfeed.feed.dealer import Slot
from trainfeed.feed.fillers import Batch, Sample, remove_loss, without_loss
from trainfeed.feed.stand_ins import StandIns
from trainfeed.feed.tags import Tag
from trainfeed.reading import recording
from trainfeed.reading.reader import display_name
from trainfeed.rows import fitted_names
from trainfeed.rows.notes import Note, take_notes
from trainfeed.rows.origins import Origins
from trainfeed.rows.samples import Samples
from trainfeed.rows.traces import Trace
from trainfeed.rows.verdict import is_a_bad_row
from trainfeed.runtime.heartbeat import Activity
from trainfeed.runtime.session import Session
from trainfeed.video import places

Collate = Callable[[list[Sample]], Batch]
Unusable = dict[int, list[Note]]  # why, by sample
_NAMED_ROWS = 8


class Slots:
    """Takes the place of a loader's dataset, so that rows are fetched by the builder, where errors can be handled."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, slots: list[Slot]) -> list[Slot]:
        return slots


@dataclass
class Fetched:
    index: int
    sample: Sample = None  # None if nothing of it can be used
    rows: list[int] = field(default_factory=list)  # the ids in `sample`
    notes: list[Note] = field(default_factory=list)


class _CollatorMetBadRow(Exception):
    """LLaMA-Factory reads a whole batch's media in its collator, which cannot say whose they were."""

    def __init__(self, indices: list[int], error: Exception) -> None:
        self.indices = indices
        self.error = error


class Builder:
    """Takes the place of a loader's collator.

    With `can_mask`, labels can switch a sample's loss off. With `light`, a batch may hold `LightPixels`.
    """

    def __init__(
        self,
        session: Session,
        samples: Samples,
        origins: Origins,
        collate: Collate,
        can_mask: bool,
        training: bool,
        light: bool = False,
    ) -> None:
        self._session = session  # first, so that a spawned worker opens it before it unpickles the rest
        self.samples = samples
        self.origins = origins  # of `samples.base`
        self._collate, self._can_mask, self._training = collate, can_mask, training
        self.light = light
        self._has_media = samples.has_media
        self._stand_ins = StandIns(samples)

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

    def __call__(self, slots: list[Slot], purpose: recording.Purpose = "train") -> tuple[Batch, Tag]:
        started, heartbeat = time.perf_counter(), self._session.heartbeat
        heartbeat.begin(Activity(samples=[slot.index for slot in slots], evaluating=not self._training))
        with self._session.sharing_reads(), recording.record(purpose, not self._can_mask, self.light) as record:
            batch, tag = self._build_around_bad_rows(slots)
        tag.count_tokens(batch)
        tag.reads, tag.build_s = record.reads, time.perf_counter() - started
        heartbeat.begin()
        return batch, tag

    def _build_around_bad_rows(self, slots: list[Slot]) -> tuple[Batch, Tag]:
        unusable: Unusable = {}
        while True:
            try:
                return self._build(slots, unusable)
            except _CollatorMetBadRow as failure:
                trials = [self.try_alone(index) for index in dict.fromkeys(failure.indices)]
                culprits = {trial.index: trial.notes for trial in trials if trial.sample is None}
                if not culprits:
                    raise DataError(
                        f"The collator failed on {self.name(failure.indices)}: {failure.error}"
                    ) from failure.error
                unusable.update(culprits)

    def _build(self, slots: list[Slot], unusable: Unusable) -> tuple[Batch, Tag]:
        fetched = [self._fetch_slot(slot, unusable) for slot in slots]
        tag = self._tag(slots, fetched)
        usable = [one for one in fetched if one.sample is not None]
        trained = [
            one for slot, one in zip(slots, fetched, strict=True) if slot.role == "turn" and one.sample is not None
        ]

        extras = [at for at, slot in enumerate(slots) if slot.role != "turn" or fetched[at].sample is None]
        for at in extras:
            if fetched[at].sample is None:
                # Where labels cannot switch a sample off, a second copy from the same batch disturbs least.
                has_twin = usable and not self._can_mask
                fetched[at] = usable[0] if has_twin else self._stand_in(slots[at].index, unusable)
            if self._can_mask:
                fetched[at].sample = without_loss(fetched[at].sample)
            elif not tag.weightless:
                reason = "stands in for a skipped row" if slots[at].role == "turn" else "evens out the ranks"
                tag.notes += [Note(row, "repeated", reason) for row in fetched[at].rows]
        tag.fillers = len(extras) if self._can_mask or tag.weightless else 0
        tag.repeats = len(extras) - tag.fillers

        batch = self._collated(fetched)
        tag.notes += self._notes_from_collation(trained)
        rows = [[Trace(row, None) for row in one.rows] for one in fetched]
        tag.contents = contents_of([one.sample for one in fetched], rows, extras, batch)
        if extras and self._can_mask:
            remove_loss(batch, [one.sample for one in fetched], extras)
        return batch, tag

    def _tag(self, slots: list[Slot], fetched: list[Fetched]) -> Tag:
        tag, has_padding = Tag(), False
        for slot, one in zip(slots, fetched, strict=True):
            if slot.role == "turn":
                tag.indices.append(slot.index)
                tag.samples += one.sample is not None
                tag.rows += one.rows
                tag.notes += one.notes
                tag.recovered += [row for row in one.rows if any(note.row == row for note in slot.failures)]
            has_padding |= slot.role == "padding" and one.sample is not None
        tag.weightless = not tag.samples and (self._can_mask or not has_padding)
        return tag

    def _fetch_slot(self, slot: Slot, unusable: Unusable) -> Fetched:
        if slot.index in unusable:
            return Fetched(slot.index, notes=unusable[slot.index])
        fetched = self._fetch(slot.index, {note.row: note for note in slot.failures if note.still_holds()})
        if fetched.sample is None:
            unusable[slot.index] = fetched.notes
        return fetched

    def _fetch(self, index: int, sure_to_fail: dict[int | None, Note]) -> Fetched:
        fetched, members = Fetched(index), []
        if self._has_media:
            self._session.heartbeat.at_samples([index])
        for position in self.samples.members(index):
            rows = self.origins.of(position)
            if rows and all(row in sure_to_fail for row in rows):
                fetched.notes += [sure_to_fail[row] for row in rows]
                continue
            try:
                members.append(self.samples.fetch(position))
            except Exception as error:
                take_notes(None, recording.current())  # they are of a row that is not trained
                fetched.notes += self._excuses(rows, error, index)
            else:
                fetched.rows += rows
                fetched.notes += take_notes(rows[0] if rows else None, recording.current())
        if members:
            fetched.sample = members if self.samples.packed else members[0]
        return fetched

    def _excuses(self, rows: list[int], error: Exception, index: int) -> list[Note]:
        notes = [note for row in rows if (note := self.samples.excuse(row, error))]
        if not notes:
            raise DataError(f"Cannot load {self.name([index])}: {places.scrubbed(repr(error))}") from error
        return notes

    def _collated(self, fetched: list[Fetched]) -> Batch:
        indices = [one.index for one in fetched]
        if self._has_media:
            self._session.heartbeat.at_samples(indices)
        try:
            # Copies: collators change their samples, and `remove_loss` still needs the lengths.
            return self._collate([dict(one.sample) if type(one.sample) is dict else one.sample for one in fetched])
        except Exception as error:
            take_notes(None, recording.current())
            if is_a_bad_row(error):
                raise _CollatorMetBadRow(indices, error) from error
            hint = (
                " If a video has changed since it was tokenized, rebuild the dataset's cache."
                if self._has_media
                else ""
            )
            cause = places.scrubbed(repr(error))
            raise DataError(f"The collator failed on {self.name(indices)}: {cause}.{hint}") from error

    def _notes_from_collation(self, fetched: list[Fetched]) -> list[Note]:
        """The reader knows only the video. Each note goes to the rows that name it."""
        notes = []
        for note in take_notes(None, recording.current()):
            for position in (position for one in fetched for position in self.samples.members(one.index)):
                videos = [fitted_names.split(video)[0] for video in self.samples.videos(position)]
                if note.video in [display_name(video) for video in videos if isinstance(video, str)]:
                    notes.append(dataclasses.replace(note, row=self.origins.of(position)[0]))
        return notes

    def try_alone(self, index: int) -> Fetched:
        """Fetch and collate one sample, to learn whether it can be used."""
        fetched = self._fetch(index, {})
        if fetched.sample is None:
            return fetched
        try:
            self._collated([fetched])
        except _CollatorMetBadRow as failure:
            return Fetched(index, notes=self._excuses(self.ids(index), failure.error, index))
        fetched.notes += self._notes_from_collation([fetched])
        return fetched

    def _stand_in(self, index: int, unusable: Unusable) -> Fetched:
        def trial(candidate: int) -> list[Note] | None:
            tried = self.try_alone(candidate)
            return tried.notes if tried.sample is None else None

        while (chosen := self._stand_ins.choose(index, unusable, trial)) is not None:
            fetched = self._fetch_slot(Slot(chosen), unusable)
            if fetched.sample is not None:  # or else it has gone bad since it was chosen
                return fetched
        raise DataError(f"No usable row was found to stand in for {self.name([index])} ({unusable[index][0].why}).")

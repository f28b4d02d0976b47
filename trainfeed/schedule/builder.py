"""Builds batches inside the loader's workers, replacing the rows that cannot be used."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

from trainfeed import activation, journal, scratch
from trainfeed.errors import DataError, VideoError
from trainfeed.schedule import notes as row_notes
from trainfeed.schedule.batches import Tag, remove_loss, without_loss
from trainfeed.schedule.dealer import Slot
from trainfeed.schedule.notes import Note
from trainfeed.schedule.provenance import Origins
from trainfeed.schedule.rows import Rows

_STAND_IN_SCAN = 20_000
_STAND_IN_TRIES = 500
_NAMED_ROWS = 8
_builders: "WeakValueDictionary[int, Builder]" = WeakValueDictionary()


class Slots:
    """Takes the place of a loader's dataset, so that rows are fetched by the builder, where errors can be handled."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, slots: list[Slot]) -> list[Slot]:
        return slots


def name_samples(key: int, indices: list[int]) -> str:
    """The rows and modality of what a builder's copy in a worker is said to be building."""
    builder = _builders.get(key)
    if builder is None:
        return "an earlier batch"
    modality = sorted({kind for index in indices for kind in builder.rows.modality(index)})
    return f"{builder.name(indices)} ({', '.join(modality) or 'text'})"


class Builder:
    """Takes the place of a loader's collator."""

    def __init__(self, rows: Rows, origins: Origins, collate: Callable[[Any], Any], can_mask: bool) -> None:
        self._token = activation.Token()
        self.rows = rows
        self.origins = origins
        self.purpose: journal.Purpose = "train"
        self._collate = collate
        self._can_mask = can_mask
        self._has_media = rows.has_media
        self._stand_ins: dict[tuple[str, ...] | None, int | None] = {}
        self._key = id(self)
        _builders[self._key] = self

    def ids(self, index: int) -> list[int]:
        return [row for position in self.rows.members(index) for row in self.origins.of(position)]

    def name(self, indices: list[int]) -> str:
        rows = [row for index in indices for row in self.ids(index)]
        return ", ".join(map(self.origins.name, rows[:_NAMED_ROWS])) + (" and more" if len(rows) > _NAMED_ROWS else "")

    def __call__(self, slots: list[Slot]) -> tuple[Any, Tag]:
        started, tag = time.perf_counter(), Tag()
        scratch.begin(builder=self._key, samples=[slot.index for slot in slots])
        tag.bad = {slot.index: slot.known_bad for slot in slots if slot.known_bad}
        with journal.keep(self.purpose, share=not self._can_mask) as book:
            try:
                batch = self._build(slots, tag)
            except VideoError:
                # LLaMA-Factory reads a whole batch's videos in its collator, so find the row by trying each alone.
                for slot in slots:
                    if slot.index not in tag.bad:
                        self.try_alone(slot.index, tag)
                batch = self._build(slots, tag)
        tag.count_tokens(batch)
        tag.reads, tag.build_s = book.reads, time.perf_counter() - started
        scratch.begin()
        return batch, tag

    def _build(self, slots: list[Slot], tag: Tag) -> Any:
        tag.notes, samples = [], []
        for slot in slots:
            found: list[Note] = []
            samples.append(None if slot.index in tag.bad else self._fetch(slot.index, found))
            if samples[-1] is None:
                found = list(tag.bad.setdefault(slot.index, tuple(found)))
            tag.notes += [] if slot.is_padding else found
        usable = [slot for slot in slots if slot.index not in tag.bad]
        tag.samples = sum(not slot.is_padding for slot in usable)
        tag.skipped = sum(not slot.is_padding for slot in slots) - tag.samples
        tag.weightless = not (tag.samples if self._can_mask else usable)
        extras = [at for at, slot in enumerate(slots) if slot.is_padding or samples[at] is None]

        for at in extras:
            index = slots[at].index
            if samples[at] is None:
                # Where labels cannot switch a sample off, a second copy from the same batch disturbs least.
                index = usable[0].index if usable and not self._can_mask else self._stand_in(index, tag)
                samples[at] = self._fetch(index, [])
            if self._can_mask:
                samples[at] = without_loss(samples[at])
            elif not tag.weightless:
                reason = "evens out the ranks" if slots[at].is_padding else "stands in for a skipped row"
                tag.notes += [Note(row, "repeated", reason) for row in self.ids(index)]
        tag.fillers = len(extras) if self._can_mask or tag.weightless else 0
        tag.repeats = len(extras) - tag.fillers

        batch = self._collated(samples, [slot.index for slot in slots])
        tag.notes += self._damage_in_collation([slot.index for slot in usable if not slot.is_padding])
        if extras and self._can_mask:
            remove_loss(batch, samples, extras)
        return batch

    def _fetch(self, index: int, notes: list[Note]) -> Any:
        """The sample, or None if nothing of it can be used."""
        members = []
        if self._has_media:
            scratch.doing(sample=index, video=None)
        for position in self.rows.members(index):
            try:
                members.append(self.rows.fetch(position))
            except Exception as error:
                row_notes.from_journal(None, journal.current())
                notes += self._excuses(self.origins.of(position), error, index)
            else:
                notes += row_notes.from_journal(next(iter(self.origins.of(position)), None), journal.current())
        return None if not members else members if self.rows.packed else members[0]

    def _excuses(self, rows: list[int], error: Exception, index: int) -> list[Note]:
        notes = [note for row in rows if (note := self.rows.excuse(row, error))]
        if not notes:
            raise DataError(f"Cannot load {self.name([index])}: {error!r}") from error
        return notes

    def _collated(self, samples: list[Any], indices: list[int]) -> Any:
        if self._has_media:
            scratch.doing(sample=None, video=None)
        try:
            # Collators change their samples, and `remove_loss` still needs the lengths.
            return self._collate([dict(sample) if type(sample) is dict else sample for sample in samples])
        except VideoError:
            raise
        except Exception as error:
            hint = " If a video has changed since it was tokenized, rebuild the dataset's cache." * self._has_media
            raise DataError(f"The collator failed on {self.name(indices)}: {error!r}.{hint}") from error

    def _damage_in_collation(self, indices: list[int]) -> list[Note]:
        return [
            Note(self.origins.of(position)[0], note.action, note.reason, note.detail, note.video)
            for note in row_notes.from_journal(None, journal.current())
            for index in indices
            for position in self.rows.members(index)
            if note.video in self.rows.videos(position)
        ]

    def try_alone(self, index: int, tag: Tag) -> bool:
        """Whether a sample can be fetched and collated. The tag gets its notes."""
        notes: list[Note] = []
        sample = self._fetch(index, notes)
        if sample is not None:
            try:
                self._collated([sample], [index])
            except VideoError as error:
                sample, notes = None, self._excuses(self.ids(index), error, index)
            notes += self._damage_in_collation([] if sample is None else [index])
        if sample is None:
            tag.bad[index] = tuple(notes)
        tag.notes += notes
        return sample is not None

    def _stand_in(self, index: int, tag: Tag) -> int:
        """A usable sample of the same modality: ranks that call the vision tower unequally often hang under ZeRO."""
        for modality in (self.rows.modality(index), None):
            if modality not in self._stand_ins:
                alike = (n for n in self._candidates() if modality is None or self.rows.modality(n) == modality)
                usable = (n for n in itertools.islice(alike, _STAND_IN_TRIES) if self.try_alone(n, Tag()))
                self._stand_ins[modality] = next(usable, None)
            if (found := self._stand_ins[modality]) is not None:
                return found
        raise DataError(f"No usable row was found to stand in for {self.name([index])} ({tag.bad[index][0].why}).")

    def _candidates(self) -> Iterator[int]:
        """The same in every process, so that a resumed run is exact, and scattered, since bad rows come in runs."""
        size = len(self.rows.dataset)
        stride = next(n for n in itertools.count(max(round(size * 0.618), 1)) if math.gcd(n, size) == 1)
        return (n * stride % size for n in range(min(size, _STAND_IN_SCAN)))

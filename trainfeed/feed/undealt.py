"""Feeds from loaders whose way of sharing rows among the ranks we do not know."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from trainfeed.errors import DataError
from trainfeed.feed.builder import Builder, Collate, Slots
from trainfeed.feed.dealer import Slot
from trainfeed.feed.fillers import Batch, Sample, without_loss
from trainfeed.feed.loader import Feed, base_loader
from trainfeed.feed.tags import Tag
from trainfeed.reading import recording
from trainfeed.rows.bad_rows import BadRows
from trainfeed.rows.notes import take_notes
from trainfeed.rows.outbox import Outbox
from trainfeed.rows.verdict import is_a_bad_row, judge
from trainfeed.runtime.session import Session


class UndealtFeed(Feed):
    def __init__(self, loader: DataLoader, session: Session, outbox: Outbox, can_mask: bool) -> None:
        try:
            batches = len(loader)
        except TypeError:
            batches = None
        super().__init__(loader, batches)
        self._untagging: _Untagging | None = None
        base = base_loader(loader)
        if isinstance(base, DataLoader):
            vars(base).update(collate_fn=_GuardedCollator(session, outbox, base.collate_fn, can_mask))
            self._untagging = _Untagging(base)
            if base is not loader:  # the framework's layer may split or join batches, so it must not see tags
                vars(loader).update(base_dataloader=self._untagging)

    def items(self, skipped: int) -> Iterator[tuple[Batch, Tag]]:
        is_bare = self._untagging is not None and self._untagging.base is self.loader
        for batch in itertools.islice(self._untagging if is_bare else self.loader, skipped, None):  # type: ignore[arg-type]
            tag = Tag.of_foreign(batch)
            while self._untagging and self._untagging.tags:
                tag.add_news(self._untagging.tags.pop(0))
            yield batch, tag


class IndexedFeed(Feed):
    """A loader that shares out its rows by itself, but asks for them by index, so that our builder can fetch them."""

    def __init__(self, loader: DataLoader, builder: Builder, bad_rows: BadRows) -> None:
        super().__init__(loader, len(loader))
        self.builder, self._bad_rows = builder, bad_rows
        base = base_loader(loader)
        vars(base).update(dataset=_SlotsByIndex(len(base.dataset)), collate_fn=builder)

    def items(self, skipped: int) -> Iterator[tuple[Batch, Tag]]:
        for batch, tag in itertools.islice(self.loader, skipped, None):
            tag.recovered = [row for row in tag.rows if row in self._bad_rows]
            yield batch, tag


class _SlotsByIndex(Slots):
    def __getitems__(self, indices: list[int]) -> list[Slot]:  # type: ignore[override]
        return [Slot(int(index)) for index in indices]


class _Untagging:
    def __init__(self, base: DataLoader) -> None:
        self.base = base
        self.tags: list[Tag] = []

    def __getattr__(self, name: str) -> Any:
        if name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.base)

    def __iter__(self) -> Iterator[Batch]:
        for batch, tag in self.base:
            self.tags.append(tag)
            yield batch


class _GuardedCollator:
    def __init__(self, session: Session, outbox: Outbox, collate: Collate, can_mask: bool) -> None:
        self._session = session  # a spawned worker opens it as it unpickles this
        self._outbox = outbox
        self._collate = collate
        self._can_mask = can_mask
        self._last_good: Sample = None

    def __call__(self, samples: list[Sample]) -> tuple[Batch, Tag]:
        with self._session.sharing_reads(), recording.record(share=not self._can_mask) as record:
            try:
                batch = self._collate_usable(samples)
            except StopIteration as error:  # to a loader's iterator it would mean that the data has ended
                raise DataError("The collator raised StopIteration. Do the tokens of a row match its media?") from error
        notes, reads = self._outbox.take()
        return batch, Tag(notes=notes + take_notes(None, record), reads=reads + record.reads)

    def _collate_usable(self, samples: list[Sample]) -> Batch:
        if not (self._can_mask and isinstance(samples, list) and all(_has_labels(sample) for sample in samples)):
            return self._collate(samples)
        try:
            batch = self._collate([dict(sample) for sample in samples])
        except Exception as error:
            if not is_a_bad_row(error):
                raise
            usable = [sample for sample in samples if self._is_usable(sample)]
            if (stand_in := usable[0] if usable else self._last_good) is None:
                raise
            fillers = [without_loss(stand_in) for _ in samples[len(usable) :]]
            return self._collate([dict(sample) for sample in usable + fillers])
        if samples[0].get("videos") or self._last_good is None:
            self._last_good = samples[0]
        return batch

    def _is_usable(self, sample: Sample) -> bool:
        try:
            self._collate([dict(sample)])
        except Exception as error:
            if not is_a_bad_row(error):
                raise
            self._outbox.notes.append(judge(None, "skipped", error))
            return False
        return True


def _has_labels(sample: Sample) -> bool:
    return isinstance(sample, Mapping) and sample.get("labels") is not None

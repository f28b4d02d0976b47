"""Wraps the loaders whose way of sharding rows among the ranks we do not know."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset
from trainfeed.loader.fillers import Batch, Collate, Sample, event_if_bad, run_collator, without_loss
from trainfeed.loader.loaders import TrackedLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot
from trainfeed.reading import recording
from trainfeed.rows.events import EventQueue, take_events
from trainfeed.rows.ledger import BadRows
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.runtime.session import Session


class PassthroughLoader(TrackedLoader):
    """Keeps a loader's own sampler and dataset, and only guards its collator and counts its batches."""

    def __init__(self, loader: DataLoader, session: Session, event_queue: EventQueue, can_mask: bool) -> None:
        try:
            batches = len(loader)
        except TypeError:
            batches = None
        super().__init__(loader, batches)
        self._source: Iterable[Batch] = loader
        self._pending: list[BatchMetadata] = []  # what the workers have sent since the last batch was yielded
        base = base_loader(loader)
        if isinstance(base, DataLoader):
            vars(base).update(collate_fn=_GuardedCollator(session, event_queue, base.collate_fn, can_mask))
            if base is loader:
                self._source = _MetadataRemover(base, self._pending)
            else:  # the framework's layer may split or join batches, so it must not see metadata
                vars(loader).update(base_dataloader=_MetadataRemover(base, self._pending))

    def items(self, skipped: int) -> Iterator[tuple[Batch, BatchMetadata]]:
        for batch in itertools.islice(self._source, skipped, None):
            metadata = BatchMetadata.of_foreign(batch)
            while self._pending:
                metadata.add_events(self._pending.pop(0))
            yield batch, metadata


class IndexedLoader(TrackedLoader):
    """A loader that shards its rows itself, but asks for them by index, so that our collator can fetch them."""

    def __init__(self, loader: DataLoader, collator: FaultTolerantCollator, bad_rows: BadRows) -> None:
        super().__init__(loader, len(loader))
        self.collator, self._bad_rows = collator, bad_rows
        base = base_loader(loader)
        vars(base).update(dataset=_SlotsByIndex(len(base.dataset)), collate_fn=collator)

    def items(self, skipped: int) -> Iterator[tuple[Batch, BatchMetadata]]:
        for batch, metadata in itertools.islice(self.loader, skipped, None):
            metadata.recovered = [row for row in metadata.rows if row in self._bad_rows]
            yield batch, metadata


class _SlotsByIndex(SlotDataset):
    def __getitems__(self, indices: list[int]) -> list[BatchSlot]:  # type: ignore[override]
        return [BatchSlot(int(index)) for index in indices]


class _MetadataRemover:
    """Wraps a loader that yields batches with metadata. It yields the batches, and adds the metadata to `pending`."""

    def __init__(self, base: DataLoader, pending: list[BatchMetadata]) -> None:
        self.base, self.pending = base, pending

    def __getattr__(self, name: str) -> Any:
        if name == "base":
            raise AttributeError(name)
        return getattr(self.base, name)

    def __len__(self) -> int:
        return len(self.base)

    def __iter__(self) -> Iterator[Batch]:
        for batch, metadata in self.base:
            self.pending.append(metadata)
            yield batch


@dataclass(eq=False, repr=False)
class _GuardedCollator:
    """Wraps a collator. Where labels can switch the loss off, it replaces bad samples with fillers."""

    session: Session  # first, so that a spawned worker opens it before it unpickles the rest
    event_queue: EventQueue
    collate: Collate
    can_mask: bool
    _last_good: Sample = None

    def __call__(self, samples: list[Sample]) -> tuple[Batch, BatchMetadata]:
        with self.session.sharing_reads(), recording.record(share=not self.can_mask) as record:
            batch = run_collator(self._collate_usable, samples)
        events, reads = self.event_queue.take()
        return batch, BatchMetadata(events=events + take_events(None, record), reads=reads + record.reads)

    def _collate_usable(self, samples: list[Sample]) -> Batch:
        if not (self.can_mask and isinstance(samples, list) and all(map(_has_labels, samples))):
            return self.collate(samples)
        try:
            batch = self.collate([dict(sample) for sample in samples])
        except Exception as error:
            if not is_a_bad_row(error):
                raise
            usable = [sample for sample in samples if self._is_usable(sample)]
            if (source := usable[0] if usable else self._last_good) is None:
                raise
            fillers = [without_loss(source) for _ in samples[len(usable) :]]
            return self.collate([dict(sample) for sample in usable + fillers])
        if samples[0].get("videos") or self._last_good is None:
            self._last_good = samples[0]
        return batch

    def _is_usable(self, sample: Sample) -> bool:
        if (event := event_if_bad(self.collate, dict(sample))) is not None:
            self.event_queue.events.append(event)
        return event is None


def _has_labels(sample: Sample) -> bool:
    return isinstance(sample, Mapping) and sample.get("labels") is not None

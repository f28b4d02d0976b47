"""Wraps the framework's own loader: times and counts its batches, and separates each from its metadata."""

import copy
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from torch.utils.data import DataLoader

from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset, lost_rows
from trainfeed.loader.fillers import Batch
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, ExactBatchSampler
from trainfeed.reading.recording import Read
from trainfeed.reading.uint8 import with_floats
from trainfeed.rows.events import RowEvent
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import Groups

FILLER = "trainfeed_filler"  # the column that marks a filler, on its way through generation and rewards


def base_loader(loader: DataLoader) -> DataLoader:
    """Return the plain `DataLoader` inside accelerate's or ms-swift's loader."""
    return getattr(loader, "base_dataloader", loader)


@dataclass
class FetchedBatches:
    """The metadata of the batches that the loop fetched inside `TrackedLoader.fetching`, and how long it waited."""

    metadata: list[BatchMetadata] = field(default_factory=list)
    waited_s: float = 0.0


class TrackedLoader:
    """A loader that knows its epoch and position. A subclass provides the batches and their metadata in `items`."""

    def __init__(self, loader: DataLoader, batches: int | None) -> None:
        self.loader = loader
        self.batches = batches  # on each rank, in one epoch; None for a stream
        self.epoch = 0  # from 0
        self.position = 0  # batches of this epoch that are done, those before a resume included
        self.resume_at: tuple[int, int] | None = None  # epoch and position
        self.epoch_offset = 0  # the loop knows nothing of a stream's epochs before a resume
        self.is_finished = False
        self.hides_skipped = False  # see `trainer.old_versions`
        self.keeps_uint8 = False  # whether the loop itself turns each batch's pixels into floats, in its micro-batch
        # Another loader of the same data, for anyone but the loop. This one's workers and position are the loop's.
        self.make_spare: Callable[[], TrackedLoader] | None = None
        self.latest_metadata = BatchMetadata()  # of the batch that the loop has fetched last
        self._dataset = getattr(loader, "dataset", None)
        self._taken: FetchedBatches | None = None

    def items(self, skipped: int) -> Iterable[tuple[Batch, BatchMetadata]]:
        """Return this epoch's batches with their metadata, without the first `skipped`."""
        raise NotImplementedError

    def state_dict(self) -> Record:
        return {"position": [self.epoch, self.position]}

    def bookmark(self) -> Callable[[], None]:
        """Return a function that makes `state_dict` give the present position again."""
        return functools.partial(vars(self).update, epoch=self.epoch, position=self.position)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is unpickled
            raise AttributeError(name)
        if name == "dataset" and self._dataset is not None:
            return self._dataset
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("A stream has no length.")
        return self.batches - self._skipped if self.hides_skipped else self.batches

    @property
    def _skipped(self) -> int:
        return self.resume_at[1] if self.resume_at and self.resume_at[0] == self.epoch else 0

    def set_epoch(self, epoch: int) -> None:
        """Start the epoch that the loop calls `epoch`."""
        self.epoch = epoch + self.epoch_offset
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(self.epoch)

    @contextmanager
    def fetching(self) -> Iterator[FetchedBatches]:
        """Record the batches that the loop fetches in this block. Only an iterator that starts here is the loop's."""
        self._taken = FetchedBatches()
        try:
            yield self._taken
        finally:
            self._taken = None

    def __iter__(self) -> Iterator[Batch]:
        if self._taken is None:
            yield from self._for_others()
        elif not self.is_finished:
            yield from self._for_the_loop()

    def _for_others(self) -> Iterator[Batch]:
        loader = self
        if self.make_spare:
            loader = self.make_spare()
            loader.set_epoch(self.epoch)
        for batch, _ in loader.items(0):
            yield with_floats(batch)

    def _for_the_loop(self) -> Iterator[Batch]:
        self.position = skipped = self._skipped
        yield from self._counted(skipped)
        if self.batches is None and skipped and self.position == skipped:  # resumed just where the stream ends
            loop_epoch = self.epoch - self.epoch_offset
            self.epoch_offset += 1
            self.set_epoch(loop_epoch)
            self.position = 0
            yield from self._counted(0)
        if self.position < (self.batches or 1):
            expected = "at least one" if self.batches is None else self.batches
            raise DataError(
                f"The data ended after {self.position} batches, but {expected} should have come. Either a row raised "
                "StopIteration, or no row is usable, or there are too few for one batch on every rank."
            )

    def _counted(self, skipped: int) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch, metadata in self.items(skipped):
            self.position, self.latest_metadata = self.position + 1 + metadata.saved_batches, metadata
            if self._taken:
                self._taken.metadata.append(metadata)
                self._taken.waited_s += time.perf_counter() - started
            yield batch if self.keeps_uint8 else with_floats(batch)
            started = time.perf_counter()
        if self._taken:
            self._taken.waited_s += time.perf_counter() - started


class MapStyleLoader(TrackedLoader):
    """The framework's loader of a map-style dataset, with our batch sampler and collator inside."""

    def __init__(self, loader: DataLoader, sampler: ExactBatchSampler, collator: FaultTolerantCollator) -> None:
        super().__init__(loader, sampler.layout.batches)
        self.slots, self.collator = sampler, collator
        base = base_loader(loader)
        # DataLoader refuses plain assignment once it is built.
        vars(base).update(dataset=SlotDataset(len(base.dataset)), batch_sampler=sampler, collate_fn=collator)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.slots.set_epoch(self.epoch)

    def items(self, skipped: int) -> Iterable[tuple[Batch, BatchMetadata]]:
        self.slots.skip = skipped
        return cast(Iterable[tuple[Batch, BatchMetadata]], self.loader)


class GenerationLoader(MapStyleLoader):
    """Reads and counts each round's rows once, though the stock loader repeats them for each batch of the round.

    The main process reads them, because the trainer needs the same frames there, and so decodes nothing again.
    """

    def __init__(
        self, loader: DataLoader, sampler: ExactBatchSampler, collator: FaultTolerantCollator, groups: Groups
    ) -> None:
        super().__init__(loader, sampler, collator)
        self.groups, sampler.repeats_in_groups = groups, True
        self.keeps_order = True  # false if the trainer moves generations to other batches, or replaces them
        self.other_reads: list[Read] = []  # this rank's, for rows that the trainer has drawn by itself
        vars(base_loader(loader)).update(collate_fn=list)

    def items(self, skipped: int) -> Iterator[tuple[Batch, BatchMetadata]]:
        """Yield each batch (a collective). After a resume within a round, the first batch reads that round again."""
        groups, world = self.groups, self.slots.world
        ranks = max(world.size // groups.copies, 1)
        for position, slots in enumerate(super().items(skipped), skipped):
            metadata, is_new = BatchMetadata(), position % (groups.passes * groups.iterations) == 0
            if is_new or position == skipped:
                rows, own, is_real = self._read_round(cast(list[BatchSlot], slots), metadata, is_new)
            size = len(is_real) // ranks // groups.passes
            start = (world.rank // groups.copies * groups.passes + position % groups.passes) * size
            metadata.real_slots = is_real[start : start + size]
            metadata.samples = sum(metadata.real_slots)
            metadata.fillers, metadata.zero_loss = size - metadata.samples, self.keeps_order and not metadata.samples
            metadata.indices, metadata.contents = own.indices, own.contents
            metadata.videos, metadata.images, metadata.generated_rows = own.videos, own.images, own.generated_rows
            yield [copy.deepcopy(row) for row in rows], metadata  # trainers change their rows in place

    def _read_round(
        self, slots: list[BatchSlot], metadata: BatchMetadata, is_new: bool
    ) -> tuple[Batch, BatchMetadata, list[bool]]:
        """Return this rank's rows, the collator's metadata for them, and whether each generation of all ranks is real.

        A group can span ranks, and all skip it if one cannot read its row. Rank 0's `metadata` gets the round's rows.
        """
        world, collator, distinct = self.slots.world, self.collator, list(dict.fromkeys(slots))
        with Session.current().sharing_reads(hold_all=True):
            built, own = world.run_and_share_errors(lambda: collator(distinct))
        own.reads, self.other_reads = own.reads + self.other_reads, []
        all_slots, by_rank = zip(*world.all_gather_list([(slots, own)]), strict=True)
        events = [event for other in by_rank for event in other.events if event.action != "repeated"]
        lost = lost_rows(events)

        def is_real(slot: BatchSlot) -> bool:
            return slot.role == "own" and lost.keys().isdisjoint(collator.ids(slot.index))

        metadata.build_s = own.build_s
        if world.is_rank0:
            indices = dict.fromkeys(slot.index for batch in all_slots for slot in batch if slot.role == "own")
            ids = [row for index in indices for row in collator.ids(index)]
            metadata.reads = [read for other in by_rank for read in other.reads]
            if is_new:
                metadata.rows = [row for row in ids if row not in lost]
                metadata.events = [lost[row] for row in ids if row in lost]
                metadata.events += dict.fromkeys(event for event in events if event.row not in lost)
                metadata.recovered = list({row for other in by_rank for row in other.recovered} - lost.keys())
            else:  # the checkpoint's totals have these rows already
                reason = "left out after a resume"
                metadata.events = [RowEvent(row, "flagged", reason, event.why) for row, event in lost.items()]
        own.generated_rows = [collator.ids(slot.index)[0] if is_real(slot) else None for slot in slots]
        by_slot = dict(zip(distinct, built, strict=True))
        rows = [{**by_slot[slot], **({} if is_real(slot) else {FILLER: True})} for slot in slots]
        return rows, own, [is_real(slot) for batch in all_slots for slot in batch]

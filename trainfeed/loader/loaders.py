"""Wraps the framework's own loader: times and counts its batches, and separates each from its metadata."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from torch.utils.data import DataLoader

from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset
from trainfeed.loader.fillers import Batch
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import ExactBatchSampler
from trainfeed.reading.uint8.tensor import with_floats
from trainfeed.runtime.json_files import Record


def base_loader(loader: DataLoader) -> DataLoader:
    """Return the plain `DataLoader` inside accelerate's or ms-swift's loader."""
    return getattr(loader, "base_dataloader", loader)


@dataclass
class FetchedBatches:
    """The metadata of the batches that the loop fetched inside `TrackedLoader.taking`, and how long it waited."""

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
        self.epoch_offset = 0  # the loop knows nothing of a stream's passes before a resume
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
            self.position, self.latest_metadata = self.position + 1, metadata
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

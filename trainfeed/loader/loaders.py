"""The framework's own loader as the loop sees it: timed, counted, and with each batch's tag set aside."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset
from trainfeed.loader.fillers import Batch
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import ExactBatchSampler
from trainfeed.reading.uint8.tensor import with_floats
from trainfeed.runtime.json_files import Record


def base_loader(loader: DataLoader) -> DataLoader:
    """The plain one inside accelerate's or ms-swift's."""
    return getattr(loader, "base_dataloader", loader)


@dataclass
class FetchedBatch:
    """What has been handed out."""

    tags: list[BatchMetadata] = field(default_factory=list)
    waited_s: float = 0.0


class TrackedLoader:
    """A subclass says in `items` where the batches and their tags come from."""

    def __init__(self, loader: DataLoader, batches: int | None) -> None:
        self.loader = loader
        self.batches = batches  # on each rank, in one epoch; None for a stream
        self.epoch = 0  # from 0
        self.position = 0  # batches of this epoch that are done, those before a resume included
        self.resume_at: tuple[int, int] | None = None  # epoch and position
        self.epoch_offset = 0  # the loop knows nothing of a stream's passes before a resume
        self.is_finished = False
        self.hides_skipped = False  # see `trainer.old_versions`
        self.stays_light = False  # whether the loop itself turns each batch's pixels into floats, at its pass
        # Another loader of the same data, for anyone but the loop. This one's workers and position are the loop's.
        self.make_spare: Callable[[], TrackedLoader] | None = None
        self.latest_tag = BatchMetadata()  # of the batch that the loop has fetched last
        self._dataset = getattr(loader, "dataset", None)
        self._taken: FetchedBatch | None = None

    def items(self, skipped: int) -> Iterable[tuple[Batch, BatchMetadata]]:
        """This epoch's, after the first `skipped`."""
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
        self.epoch = epoch + self.epoch_offset
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(self.epoch)

    @contextmanager
    def taking(self) -> Iterator[FetchedBatch]:
        """Around the loop's own fetches. Only an iterator that starts in here counts as the loop's."""
        self._taken = FetchedBatch()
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
        feed = self
        if self.make_spare:
            feed = self.make_spare()
            feed.set_epoch(self.epoch)
        for batch, _ in feed.items(0):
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
                f"The data ended after {self.position} batches, where {expected} had to come. Either a row raised "
                "StopIteration, or no row is usable, or there are too few for one batch on every rank."
            )

    def _counted(self, skipped: int) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch, tag in self.items(skipped):
            self.position, self.latest_tag = self.position + 1, tag
            if self._taken:
                self._taken.tags.append(tag)
                self._taken.waited_s += time.perf_counter() - started
            yield batch if self.stays_light else with_floats(batch)
            started = time.perf_counter()
        if self._taken:
            self._taken.waited_s += time.perf_counter() - started


class MapStyleLoader(TrackedLoader):
    """A loader with our dealer and builder inside."""

    def __init__(
        self, loader: DataLoader, exact_sampler: ExactBatchSampler, batch_collator: FaultTolerantCollator
    ) -> None:
        super().__init__(loader, exact_sampler.layout.batches)
        self.exact_sampler, self.batch_collator = exact_sampler, batch_collator
        base = base_loader(loader)
        # DataLoader refuses plain assignment once it is built.
        vars(base).update(
            dataset=SlotDataset(len(base.dataset)), batch_sampler=exact_sampler, collate_fn=batch_collator
        )

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.exact_sampler.set_epoch(self.epoch)

    def items(self, skipped: int) -> Iterable[tuple[Batch, BatchMetadata]]:
        self.exact_sampler.skip = skipped
        items: Iterable[tuple[Batch, BatchMetadata]] = self.loader
        return items

"""The framework's own loader, with our dealer and builder inside, as the training loop sees it."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch

from trainfeed.errors import DataError
from trainfeed.host import Host
from trainfeed.schedule.batches import Tag
from trainfeed.schedule.builder import Builder, Slots
from trainfeed.schedule.dealer import Dealer
from trainfeed.schedule.guard import GuardedCollator

_KEY = "trainfeed_feed"


def base_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


class Feed:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.dealer: Dealer | None = None
        self.builder: Builder | None = None
        self.tags: list[Tag] = []  # of the batches handed out since they were last taken
        self.waited_s = 0.0
        self.epoch = 0  # from 0
        self.position = 0  # batches of this epoch that are done, skipped ones included
        self.is_finished = False
        self.hides_skipped = False  # see `legacy`
        self.epoch_offset = 0
        self.resume_at: tuple[int, int] | None = None  # epoch and position
        self._dataset = getattr(loader, "dataset", None)
        try:
            self.batches: int | None = len(loader)
        except TypeError:
            self.batches = None

    @classmethod
    def adopt(cls, loader: Any, host: Host, source: Any, can_mask: bool, training: bool, deal: bool = True) -> "Feed":
        """`source` is the dataset as the trainer was given it; the loader may hold a copy with fewer columns."""
        base = base_loader(loader)
        if isinstance(loader, Feed) or _KEY in vars(base):  # the trainer reuses loaders with persistent workers
            known: Feed = loader if isinstance(loader, Feed) else vars(base)[_KEY]
            return known
        feed = cls(loader)
        dealing = host.dealing(loader) if deal else None
        # DataLoader refuses plain assignment once it is built.
        if dealing is not None:
            size = len(base.dataset)
            if source is None or not hasattr(source, "__len__") or len(source) != size:
                source = base.dataset
            origins = host.provenance.origins(host.rows(source).base, training)
            feed.dealer, feed.batches = Dealer(dealing, size), dealing.layout.batches
            feed.builder = Builder(host.rows(base.dataset), origins, base.collate_fn, can_mask)
            vars(base).update(dataset=Slots(size), batch_sampler=feed.dealer, collate_fn=feed.builder)
        elif isinstance(base, torch.utils.data.DataLoader):
            vars(base).update(collate_fn=GuardedCollator(base.collate_fn, can_mask and training))
        if getattr(base, "persistent_workers", False) and not training:
            vars(base)[_KEY] = feed
        return feed

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return self._dataset if name == "dataset" and self._dataset is not None else getattr(self.loader, name)

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("A stream has no length.")
        return self.batches - (self._skip if self.hides_skipped else 0)

    @property
    def _skip(self) -> int:
        return self.resume_at[1] if self.resume_at and self.resume_at[0] == self.epoch else 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch + self.epoch_offset
        for target in (self.loader, self.dealer):
            if hasattr(target, "set_epoch"):
                target.set_epoch(self.epoch)  # type: ignore[union-attr]

    def take(self) -> tuple[list[Tag], float]:
        taken, self.tags, self.waited_s = (self.tags, self.waited_s), [], 0.0
        return taken

    def __iter__(self) -> Iterator[Any]:
        if self.is_finished:
            return
        self.position = skipped = self._skip
        yield from self._timed(skipped)
        if self.batches is None and skipped and self.position == skipped:  # resumed just where the stream ends
            self.epoch_offset += 1
            self.set_epoch(self.epoch + 1 - self.epoch_offset)
            self.position = 0
            yield from self._timed(0)
        if self.position < (self.batches or 1):
            expected = "at least one" if self.batches is None else self.batches
            raise DataError(
                f"The data ended after {self.position} batches, where {expected} had to come. Either a row raised "
                "StopIteration, or no row is usable, or there are too few for one batch on every rank."
            )

    def _timed(self, skipped: int) -> Iterator[Any]:
        started = time.perf_counter()
        if self.dealer:
            self.dealer.skip = skipped
        for item in self.loader if self.dealer else itertools.islice(self.loader, skipped, None):
            batch, tag = item if self.dealer else (item, Tag.of_foreign(item))
            self.tags.append(tag)
            self.position += 1
            self.waited_s += time.perf_counter() - started
            yield batch
            started = time.perf_counter()
        self.waited_s += time.perf_counter() - started

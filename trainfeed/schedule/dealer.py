"""Deals each epoch's order to the ranks, in the framework's own pattern, and marks what only evens them out."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainfeed import ranks
from trainfeed.schedule.layout import Layout
from trainfeed.schedule.notes import Note


@dataclass(frozen=True)
class Dealing:
    """What a stock loader would do."""

    layout: Layout
    rank: int
    sampler: Any
    order: Callable[[], list[int]]  # the current epoch's, over all ranks, from the real sampler


def accelerate_dealing(loader: Any) -> Dealing | None:
    from accelerate.data_loader import BatchSamplerShard, DataLoaderShard

    if type(loader) is not DataLoaderShard or loader.use_stateful_dataloader:
        return None
    batches, world, rank = loader.batch_sampler, 1, 0
    if type(batches) is BatchSamplerShard and batches.even_batches and not batches.split_batches:
        batches, world, rank = batches.batch_sampler, batches.num_processes, batches.process_index
    if type(batches) is not torch.utils.data.BatchSampler or not hasattr(loader.dataset, "__len__"):
        return None
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None
    sampler = batches.sampler
    layout = Layout(len(sampler), world, batches.batch_size, batches.drop_last)
    return Dealing(layout, rank, sampler, lambda: list(sampler))


class Slot(NamedTuple):
    index: int  # type: ignore[assignment]
    is_padding: bool = False
    known_bad: tuple[Note, ...] = ()


class Dealer:
    """Takes the place of a loader's batch sampler. Runs in the main process."""

    def __init__(self, dealing: Dealing, dataset_size: int) -> None:
        self.layout = dealing.layout
        self.sampler = dealing.sampler
        self.skip = 0
        self.known_bad: dict[int, tuple[Note, ...]] = {}
        self.left_out: list[int] = []  # the samples that this epoch's order does not reach
        # accelerate reads these two to trim the padding from evaluation results.
        self.batch_size, self.num_processes = self.layout.batch_size, self.layout.ranks
        self._dealing = dealing
        self._dataset_size = dataset_size
        self._restored: bytes | None = None
        self._drawn_from: bytes | None = None

    def __len__(self) -> int:
        return self.layout.batches - self.skip

    def __bool__(self) -> bool:
        return True  # even with no batches

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Slot]]:
        layout, order = self.layout, self._draw()
        reached = np.zeros(self._dataset_size, bool)
        reached[order[: layout.slots]] = True
        self.left_out = np.flatnonzero(~reached).tolist()
        for batch in range(self.skip, layout.batches):
            indices = [(order[at % layout.samples], at) for at in layout.positions(self._dealing.rank, batch)]
            yield [Slot(index, at >= layout.samples, self.known_bad.get(index, ())) for index, at in indices]

    @property
    def _generator(self) -> Any:
        """Where a sampler that is not seeded by epoch takes its randomness from."""
        sampler = self.sampler
        return None if hasattr(sampler, "set_epoch") else getattr(sampler, "generator", None) or torch.default_generator

    def _draw(self) -> list[int]:
        generator = self._generator
        if generator is None:
            return self._dealing.order()
        # Ranks whose generators have drifted apart, or a resumed run, would otherwise deal from different orders.
        own = _state_of(generator)
        self._drawn_from = ranks.from_first(self._restored or own)
        self._restored = None
        if self._drawn_from != own:
            generator.set_state(torch.frombuffer(bytearray(self._drawn_from), dtype=torch.uint8))
        order = self._dealing.order()
        if self._drawn_from != own and generator is torch.default_generator:
            generator.set_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))
        return order

    def order_state(self, mid_epoch: bool) -> str | None:
        """What a resumed run needs to draw the order that an unbroken one trains next."""
        generator = self._generator
        if generator is None or (generator is torch.default_generator and not mid_epoch):
            return None  # the trainer restores the global generator itself
        return base64.b64encode(self._drawn_from if mid_epoch and self._drawn_from else _state_of(generator)).decode()

    def restore(self, state: str | None) -> None:
        self._restored = base64.b64decode(state) if state else None


def _state_of(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())

"""Shards each epoch's order among the ranks as the framework would, and marks the padding that evens them out."""

import base64
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from trainfeed.balance.balancer import Balancer
from trainfeed.grouping.grouper import Grouper
from trainfeed.rows.events import RowEvent
from trainfeed.runtime.distributed import World
from trainfeed.schedule.layout import EMPTY, Counts, Geometry, Grid, Layout, Order, done_first

Failures = Callable[[int], tuple[RowEvent, ...]]  # how a sample's rows have failed before


class Seeds(NamedTuple):
    """The trainer's arguments that decide the order of the samples."""

    seed: int
    data_seed: int | None


class OrderSpec(NamedTuple):
    """Says which run's order to draw. A field that is None takes this run's value."""

    geometry: Geometry | None = None  # some samplers shuffle or group by it
    seeds: Seeds | None = None


@dataclass(frozen=True)
class ShardingSpec:
    """A loader's layout and sampler, and this process's rank in that layout."""

    layout: Layout
    rank: int
    sampler: Sampler
    order: Callable[[OrderSpec], list[int]]  # the real sampler's, over all ranks, for the epoch that it was last given


def accelerate_sharding(loader: DataLoader) -> ShardingSpec | None:
    """Return how a loader of accelerate shards its samples, or None if it is not of the usual kind."""
    from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
    from transformers.trainer_pt_utils import LengthGroupedSampler

    if type(loader) is not DataLoaderShard or loader.use_stateful_dataloader:
        return None
    batches, ranks, rank = loader.batch_sampler, 1, 0
    if type(batches) is BatchSamplerShard and batches.even_batches and not batches.split_batches:
        batches, ranks, rank = batches.batch_sampler, batches.num_processes, batches.process_index
    if type(batches) is not torch.utils.data.BatchSampler or not hasattr(loader.dataset, "__len__"):
        return None
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return None
    sampler = batches.sampler

    def order(order_spec: OrderSpec) -> list[int]:
        drawing, (geometry, seeds) = sampler, order_spec
        if geometry and isinstance(sampler, LengthGroupedSampler):
            drawing = copy.copy(sampler)
            drawing.batch_size = geometry.batch_size * geometry.accumulation
        if seeds and hasattr(sampler, "initial_seed"):
            drawing = copy.copy(sampler)
            drawing.initial_seed = seeds.seed if seeds.data_seed is None else seeds.data_seed
        return list(drawing)

    return ShardingSpec(Layout(len(sampler), ranks, batches.batch_size, batches.drop_last), rank, sampler, order)


@dataclass(frozen=True)
class BatchSlot:
    """One position in a batch, and the sample that is to fill it."""

    index: int  # of the sample
    # own: the sample is due here. padding: it evens out the ranks. idle: a resume has left the batch nothing to train.
    role: Literal["own", "padding", "idle"] = "own"
    failures: tuple[RowEvent, ...] = ()
    done: tuple[int, ...] = ()  # the offsets in a pack of the rows that were trained before a resume


class MergedBatch(list[BatchSlot]):
    """The slots of one forward pass of `group_by_video`, which may come from several configured micro-batches."""

    def __init__(self, slots: list[BatchSlot], batches: list[int], saved_batches: int) -> None:
        super().__init__(slots)
        self.batches = batches  # each slot's micro-batch, numbered over all ranks of the step
        self.saved_batches = saved_batches  # in a step's last pass: the step's micro-batches, minus its passes


Batches = Iterator[list[BatchSlot]]


@dataclass(frozen=True)
class ResumePoint:
    """The samples that an epoch had finished before a resume."""

    epoch: int
    samples: int  # how many
    counts: Counts | None  # how often each sample was drawn; None if they are the first of the order
    generator_state: str | None = None
    in_packs: dict[int, tuple[int, ...]] = field(default_factory=dict)  # `BatchSlot.done` of partly done packs


class ExactBatchSampler:
    """Replaces a loader's batch sampler, so that each sample is trained once. It runs in the main process."""

    def __init__(self, sharding_spec: ShardingSpec, dataset_size: int, world: World, failures: Failures) -> None:
        self.layout = sharding_spec.layout
        self.sampler = sharding_spec.sampler
        self.skip = 0  # batches
        self.resumed: ResumePoint | None = None
        self.order_geometry: Geometry | None = None  # of the run that is being continued
        self.balancer: Balancer | None = None
        self.grouper: Grouper | None = None
        self.swap_batches: Callable[[Batches], Batches] = iter  # `tune` puts its heavy batches in through this
        self.repeats_in_groups = False  # the sampler repeats each sample, and a `GenerationLoader` counts it once
        # accelerate reads these two to trim the padding from evaluation results.
        self.batch_size, self.num_processes = self.layout.batch_size, self.layout.ranks
        self._sharding_spec, self._dataset_size = sharding_spec, dataset_size
        self.world, self._failures = world, failures
        self._epoch = 0
        self.order: Order = np.empty(0, np.int64)  # this epoch's, once drawn
        self._drawn_from: str | None = None

    def __len__(self) -> int:
        return self.layout.batches - self.skip

    def __bool__(self) -> bool:
        return True  # even with no batches

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    @property
    def _resumed_now(self) -> ResumePoint:
        return self.resumed if self.resumed and self.resumed.epoch == self._epoch else ResumePoint(self._epoch, 0, None)

    def __iter__(self) -> Batches:
        return self.swap_batches(self._batches())

    def _batches(self) -> Batches:
        layout, resumed = self.layout, self._resumed_now
        self.order = order = self._rearranged(self._draw(resumed.generator_state), resumed)
        grouper = self.grouper if self.grouper and self.grouper.may_merge() else None
        balancer = self.balancer if grouper is self.grouper else None  # it was made for merged passes
        accumulation = grouper.accumulation if grouper else balancer.accumulation if balancer else 1
        for first_batch in range(self.skip, layout.batches, accumulation):  # a resume skips whole steps
            positions = layout.positions(first_batch, accumulation, resumed.samples)
            if grouper:
                yield from self._merged(grouper, positions)
                continue
            if balancer:
                positions = balancer.arranged(positions, order, self._epoch)
            for batch in positions[:, self._sharding_spec.rank].tolist():
                yield [self._slot(order, position) for position in batch if position != EMPTY] or [self._slot(order)]

    def _merged(self, grouper: Grouper, positions: Grid) -> Batches:
        passes = grouper.passes(positions, self.order, self.balancer, self._epoch)[self._sharding_spec.rank]
        for number, groups in enumerate(passes, 1):
            members = [member for group in groups for member in group]
            slots = [self._slot(self.order, member.position) for member in members]
            saved_batches = len(positions) - number if number == len(passes) else 0
            yield MergedBatch(slots, [member.batch for member in members], saved_batches)

    def _rearranged(self, drawn: Order, start: ResumePoint) -> Order:
        """Return the order to train: in groups if that is asked for, and with the samples that are done first."""
        if self.grouper:
            return self.grouper.order(drawn, self.layout, start.samples, start.counts)
        return drawn if start.counts is None else done_first(drawn, start.counts)

    def _slot(self, order: Order, position: int = EMPTY) -> BatchSlot:
        if position == EMPTY:
            return BatchSlot(int(order[self._resumed_now.samples]), "idle")
        index = int(order[position % self.layout.samples])
        if position >= self.layout.samples:
            return BatchSlot(index, "padding", self._failures(index))
        return BatchSlot(index, "own", self._failures(index), self.partly_done.get(index, ()))

    @property
    def partly_done(self) -> dict[int, tuple[int, ...]]:
        """The packs of this epoch that have some rows from before a resume, with the offsets of those rows."""
        return self._resumed_now.in_packs

    def preview(self) -> tuple[ResumePoint, Order]:
        """Return where the run starts, and the order that it should draw there. Call it before the first step."""
        start = self.resumed or ResumePoint(0, 0, None)
        order = self.earlier_order(start.epoch, OrderSpec(self.order_geometry), start.generator_state)
        return start, self._rearranged(order, start)

    def _draw(self, generator_state: str | None) -> Order:
        """Draw this epoch's order. This is a collective, unless the sampler is seeded by the epoch."""
        order_spec, generator = OrderSpec(self.order_geometry), self._generator
        if generator is None:
            return np.array(self._sharding_spec.order(order_spec), np.int64)
        # Ranks whose generators have drifted apart, or a resumed run, would otherwise shard different orders.
        own = _state_of(generator)
        self._drawn_from = self.world.broadcast_from_rank0(lambda: generator_state or own)
        _set_state(generator, self._drawn_from)
        order = self._sharding_spec.order(order_spec)
        if self._drawn_from != own and generator is torch.default_generator:
            _set_state(generator, own)
        return np.array(order, np.int64)

    def earlier_order(self, epoch: int, order_spec: OrderSpec, generator_state: str | None) -> Order:
        """Return the order that another run drew, and leave the sampler and its generator as they were."""
        generator, own_epoch = self._generator, self._epoch
        own_state = None if generator is None else _state_of(generator)
        self.set_epoch(epoch)
        if generator is not None and generator_state:
            _set_state(generator, generator_state)
        order = self._sharding_spec.order(order_spec)
        if own_state:
            _set_state(generator, own_state)
        self.set_epoch(own_epoch)
        return np.array(order, np.int64)

    @property
    def _generator(self) -> "torch.Generator | None":
        """The random generator of a sampler that is not seeded by the epoch."""
        if hasattr(self.sampler, "set_epoch") or isinstance(self.sampler, torch.utils.data.SequentialSampler):
            return None
        return getattr(self.sampler, "generator", None) or torch.default_generator

    def generator_state(self, mid_epoch: bool) -> str | None:
        """Return the state with which a resumed run draws the order that an unbroken run would train next."""
        generator = self._generator
        if generator is None or (generator is torch.default_generator and not mid_epoch):
            return None  # the trainer restores the global generator itself
        return self._drawn_from if mid_epoch and self._drawn_from else _state_of(generator)

    def samples_done(self, batches: int) -> int:
        """Return how many samples are done once each rank has trained this many batches of the epoch."""
        reached = min(batches * self.layout.ranks * self.layout.batch_size, self.layout.samples)
        return max(reached, self._resumed_now.samples)

    def done(self, batches: int) -> Counts:
        """Return how often each sample has been drawn once each rank has trained this many batches of the epoch."""
        return np.bincount(self.order[: self.samples_done(batches)], minlength=self._dataset_size)

    def waiting(self) -> Order:
        """Return the samples that are not known to be done. Call it before the first step."""
        if self.resumed is None or self.resumed.counts is None:
            return np.arange(self._dataset_size)
        return np.flatnonzero(self.resumed.counts == 0)

    def left_out(self) -> list[int]:
        """Return the samples that this epoch does not reach."""
        samples: list[int] = np.flatnonzero(self.done(self.layout.batches) == 0).tolist()
        return samples

    def draws_each_once(self) -> bool:
        """Return whether this epoch's order is a shuffle, and not drawn with replacement or in unknown groups."""
        is_shuffle = len(self.order) == self._dataset_size and bool(np.all(np.bincount(self.order) == 1))
        return is_shuffle or self.repeats_in_groups


def _state_of(generator: torch.Generator) -> str:
    return base64.b64encode(generator.get_state().numpy()).decode()


def _set_state(generator: torch.Generator, state: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))

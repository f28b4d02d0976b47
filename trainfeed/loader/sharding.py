"""Describes what a stock loader would do: each epoch's order, and how it is sharded among the ranks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Sampler

from trainfeed.schedule.layout import Layout
from trainfeed.schedule.position import Geometry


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
        drawing = sampler
        if order_spec.geometry and isinstance(sampler, LengthGroupedSampler):
            drawing = copy.copy(sampler)
            drawing.batch_size = order_spec.geometry.batch_size * order_spec.geometry.accumulation
        if order_spec.seeds and hasattr(sampler, "initial_seed"):
            drawing = copy.copy(sampler)
            drawing.initial_seed = (
                order_spec.seeds.seed if order_spec.seeds.data_seed is None else order_spec.seeds.data_seed
            )
        return list(drawing)

    return ShardingSpec(Layout(len(sampler), ranks, batches.batch_size, batches.drop_last), rank, sampler, order)

"""What a stock loader would do: the order of each epoch, and how it falls to the ranks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Sampler

from trainfeed.schedule.layout import Layout
from trainfeed.schedule.position import Geometry


class Seeds(NamedTuple):
    seed: int
    data_seed: int | None


class OrderSpec(NamedTuple):
    """Which run's order to draw. What is None is this run's own."""

    geometry: Geometry | None = None  # some samplers shuffle or group by it
    seeds: Seeds | None = None


@dataclass(frozen=True)
class ShardingSpec:
    layout: Layout
    rank: int
    sampler: Sampler
    order: Callable[
        [OrderSpec], list[int]
    ]  # over all ranks, from the real sampler, for the epoch that it was last given


def accelerate_dealing(loader: DataLoader) -> ShardingSpec | None:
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

    def order(recipe: OrderSpec) -> list[int]:
        drawing = sampler
        if recipe.geometry and isinstance(sampler, LengthGroupedSampler):
            drawing = copy.copy(sampler)
            drawing.batch_size = recipe.geometry.batch_size * recipe.geometry.accumulation
        if recipe.seeds and hasattr(sampler, "initial_seed"):
            drawing = copy.copy(sampler)
            drawing.initial_seed = recipe.seeds.seed if recipe.seeds.data_seed is None else recipe.seeds.data_seed
        return list(drawing)

    return ShardingSpec(Layout(len(sampler), ranks, batches.batch_size, batches.drop_last), rank, sampler, order)

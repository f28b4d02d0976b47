"""Predicts the order in which a run will read its samples, with ms-swift's own samplers."""

import itertools
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import Dataset, Sampler

from swift_ext.framework import shard_dealing
from swift_ext.modules import is_version_3, swift_module
from trainfeed.commands.job import Config, Described, Orders, trainer_orders
from trainfeed.loader.sampler import OrderSpec
from trainfeed.runtime import packages
from trainfeed.schedule.position import Geometry, Order
from trainfeed.settings import parse_boolean

if TYPE_CHECKING:
    from swift.arguments import SftArguments

_WITH_THE_TRAINERS_SAMPLER = ("orpo", "simpo", "cpo", "kto", "rm")


def of_trainer(args: "SftArguments", given: Config, dataset: Dataset) -> Orders | str:
    """Return a function that yields each epoch's order under a Trainer, or the reason why it is not known."""
    kind, training = given.get("rlhf_type"), args.training_args
    if int(given.get("sequence_parallel_size") or 1) > 1:
        return "the sampler of sequence parallelism needs its ranks"
    if kind in _WITH_THE_TRAINERS_SAMPLER:
        return trainer_orders(training, len(dataset), shuffles=True)
    if kind not in (None, "dpo"):
        return f"rlhf_type {kind} generates its answers, whose tokens are not counted here"
    is_grouped = getattr(training, "group_by_length", False)
    grouping = {"group_by_length": True, "lengths": list(dataset["lengths"])} if is_grouped else {}

    def orders(plan: Described) -> Iterator[Order]:
        shuffles, size = training.train_dataloader_shuffle, len(dataset)
        sampler = swift_module("shard").BatchSamplerShard(
            size, plan.batch_size, shuffles, False, training.data_seed, **grouping
        )
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield np.array(shard_dealing(sampler, size).order(OrderSpec(Geometry(plan.ranks, plan.batch_size, 1))))

    return orders


def of_megatron(args: "SftArguments", given: Config, dataset: Dataset) -> Orders | str:
    """Return a function that yields each epoch's order in Megatron-SWIFT, or the reason why it is not known."""
    if is_version_3() or given.get("rlhf_type") in ("grpo", "gkd"):
        return "this loop has a sampler of its own"
    # Run alone, since its package cannot be imported without CUDA.
    file = Path(packages.module("swift").__path__[0], "megatron", "trainers", "batch_sampler.py")
    kind = runpy.run_path(str(file))["MegatronPretrainingRandomSampler"]
    options = {
        "data_sharding": parse_boolean(given.get("data_sharding", False)),
        "shuffle": parse_boolean(given.get("train_dataloader_shuffle", True)),
        "group_by_length": parse_boolean(given.get("group_by_length", False)),
        "seed": args.data_seed,
    }

    def orders(plan: Described) -> Iterator[Order]:
        size, ranks = len(dataset), plan.ranks
        samplers = [kind(dataset, size, 0, plan.batch_size, rank, ranks, **options) for rank in range(ranks)]
        rounds = zip(*map(_without_end, samplers), strict=False)
        while True:
            yield np.array(list(itertools.islice(rounds, size // (ranks * plan.batch_size)))).ravel()

    return orders


def _without_end(sampler: Sampler) -> Iterator[list[int]]:
    while True:
        yield from sampler

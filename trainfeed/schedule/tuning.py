"""Chooses the loader settings that the user left unset. None of them changes which rows a batch holds."""

import multiprocessing
import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainfeed import console, machine, ranks
from trainfeed.console import count
from trainfeed.errors import TrainfeedError
from trainfeed.schedule.batches import tensor_bytes
from trainfeed.schedule.dealer import Slot
from trainfeed.schedule.feed import Feed, base_loader
from trainfeed.schedule.layout import ceil_div

WORKERS, PREFETCH = "dataloader_num_workers", "dataloader_prefetch_factor"
_WORKER_BYTES = 400 << 20  # a forked interpreter's own pages, and a decoder
_BUILD_COPIES = 3  # of a batch, while it is built
_MARGIN = 2  # batches vary, and only one is measured
_SCANNED = 200


@dataclass(frozen=True)
class Budget:
    """One rank's share."""

    cores: int
    memory: int
    shared_memory: int

    @classmethod
    def measure(cls) -> "Budget":
        sharers = machine.local_ranks()
        return cls(machine.cores_per_rank(), machine.free_memory() // sharers, machine.free_shared_memory() // sharers)


def choose(budget: Budget, batch_bytes: int, window: int, workers: int | None, prefetch: int | None) -> tuple[int, int]:
    """Return the workers and the prefetch depth; given values are kept.

    The trainer fetches a whole accumulation window at once, so the queue should hold one.
    """
    batch_bytes *= _MARGIN

    def fits(count: int, depth: int) -> bool:
        queued = (count * depth + 2) * batch_bytes
        building = count * (_WORKER_BYTES + _BUILD_COPIES * batch_bytes)
        return queued <= budget.shared_memory and queued + building <= budget.memory * 0.8

    counts = range(machine.most_loader_workers(budget.cores), 0, -1) if workers is None else [workers]
    for number in counts:
        depths = [prefetch] if prefetch else range(max(ceil_div(window, max(number, 1)), 2), 0, -1)
        if depth := next((depth for depth in depths if fits(number, depth)), None):
            return number, depth
    return workers or 0, prefetch or 1


def tune(feed: Feed, unset: Collection[str], window: int) -> None:
    base = base_loader(feed.loader)
    if not isinstance(base, torch.utils.data.DataLoader):
        return
    has_media = feed.builder is not None and feed.builder.rows.has_media
    # A stream's order depends on its workers; text needs none; and a spawned worker would copy the collator's model.
    context = base.multiprocessing_context or multiprocessing.get_context()
    can_fork = context.get_start_method() == "fork"
    workers = None if WORKERS in unset and has_media and (can_fork or base.num_workers) else base.num_workers
    prefetch = None if PREFETCH in unset else base.prefetch_factor
    if workers == 0 or (workers is not None and prefetch is not None) or feed.builder is None:
        return
    budget, batch_bytes = Budget.measure(), _batch_bytes(feed) if has_media else 0
    # The same on every rank, so that one line describes the run.
    workers, prefetch = min(ranks.joined([choose(budget, batch_bytes, window, workers, prefetch)]))
    vars(base).update(num_workers=workers, prefetch_factor=prefetch if workers else None)
    if not workers:
        vars(base).update(persistent_workers=False, _DataLoader__multiprocessing_context=None)
    console.say(
        f"Loader: {count(workers, 'worker')}" + f", prefetch {prefetch}" * bool(workers) + ", "
        f"{count(machine.decoder_threads(workers), 'decoder thread')} each. A rank has {count(budget.cores, 'core')}, "
        f"{budget.memory / 2**30:.1f} GiB of memory and {budget.shared_memory / 2**30:.1f} GiB of shared memory"
        + f"; a batch takes about {batch_bytes / 2**20:.0f} MiB" * has_media
        + "."
    )


def _batch_bytes(feed: Feed) -> int:
    """Build one sample, of video if there is one, without disturbing any random generator."""
    assert feed.builder is not None and feed.dealer is not None
    rows = feed.builder.rows
    scanned = range(0, len(rows.dataset), max(len(rows.dataset) // _SCANNED, 1))
    index = max(scanned, key=lambda n: ("videos" in rows.modality(n), len(rows.modality(n))))
    states: Any = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        return tensor_bytes(feed.builder([Slot(index)])[0]) * feed.dealer.layout.batch_size
    except TrainfeedError:  # training meets it again, and reports it in its place
        return 0
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

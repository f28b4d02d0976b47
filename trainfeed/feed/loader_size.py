"""Chooses the loader settings that the user left unset. None of them changes which rows a batch holds."""

import multiprocessing
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from trainfeed.errors import TrainfeedError
from trainfeed.feed.dealer import Slot
from trainfeed.feed.fillers import Batch
from trainfeed.feed.loader import DealtFeed, base_loader
from trainfeed.reading.light_pixels import LightPixels
from trainfeed.runtime import console, machine
from trainfeed.runtime.console import count
from trainfeed.runtime.world import World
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
    def measure(cls, local_ranks: int) -> "Budget":
        memory, shared_memory = machine.free_memory(), machine.free_shared_memory()
        return cls(machine.cores_per_rank(local_ranks), memory // local_ranks, shared_memory // local_ranks)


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


def size_loader(feed: DealtFeed, world: World, unset: Collection[str], window: int) -> None:
    """A collective. Not for streams, whose order depends on their workers."""
    base = base_loader(feed.loader)
    has_media = feed.builder.samples.has_media
    # Text needs no workers, and a spawned one would copy the collator's model.
    context = base.multiprocessing_context or multiprocessing.get_context()
    can_start = context.get_start_method() == "fork" or base.num_workers
    workers = None if WORKERS in unset and has_media and can_start else base.num_workers
    prefetch = None if PREFETCH in unset else base.prefetch_factor
    if workers == 0 or (workers is not None and prefetch is not None):
        return
    budget = Budget.measure(world.local_size)
    batch_bytes = _batch_bytes(feed) if has_media else 0
    # The same on every rank, so that one line describes the run.
    workers, prefetch = min(world.joined([choose(budget, batch_bytes, window, workers, prefetch)]))
    vars(base).update(num_workers=workers, prefetch_factor=prefetch if workers else None)
    if not workers:
        vars(base).update(persistent_workers=False, _DataLoader__multiprocessing_context=None)

    chosen = f"{count(workers, 'worker')}, prefetch {prefetch}" if workers else "0 workers"
    threads = count(machine.decoder_threads(world.local_size, workers), "decoder thread")
    batch = f"; a batch takes about {batch_bytes / 2**20:.0f} MiB" if has_media else ""
    console.say(
        f"Loader: {chosen}, {threads} each. A rank has {count(budget.cores, 'core')}, "
        f"{budget.memory / 2**30:.1f} GiB of memory and {budget.shared_memory / 2**30:.1f} GiB of shared memory{batch}."
    )


def _batch_bytes(feed: DealtFeed) -> int:
    """Build one sample that is still to be trained, of video if there is one, and disturb no random generator.

    A framework's own collator is given blank frames, which saves a decode before the first step.
    """
    samples, waiting = feed.builder.samples, feed.dealer.waiting()
    scanned = waiting[:: max(len(waiting) // _SCANNED, 1)].tolist()
    if not scanned:
        return 0
    index = max(scanned, key=lambda n: ("videos" in samples.modality(n), len(samples.modality(n))))
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        batch, _ = feed.builder([Slot(index)], "count" if feed.builder.light else "train")
        return _tensor_bytes(batch) * feed.dealer.layout.batch_size
    except TrainfeedError:  # training meets it again, and reports it in its place
        return 0
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _tensor_bytes(batch: Batch) -> int:
    if isinstance(batch, LightPixels):
        return batch.held_bytes
    if torch.is_tensor(batch):
        return int(batch.numel() * batch.element_size())
    if isinstance(batch, Mapping):
        return sum(map(_tensor_bytes, batch.values()))
    return sum(map(_tensor_bytes, batch)) if isinstance(batch, list | tuple) else 0

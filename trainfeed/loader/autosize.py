"""Chooses the loader settings that the user left unset. None of them changes which rows a batch holds."""

import math
import multiprocessing
import pickle
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainfeed.balance.lengths import Lengths
from trainfeed.errors import TrainfeedError
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import MapStyleLoader, base_loader
from trainfeed.loader.sampler import BatchSlot
from trainfeed.reading.uint8 import LightPixels
from trainfeed.runtime import console, machine
from trainfeed.runtime.batch_transfer import SPARE_FILES
from trainfeed.runtime.console import count
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import ceil_div

WORKERS, PREFETCH = "dataloader_num_workers", "dataloader_prefetch_factor"
_WORKER_BYTES = 400 << 20  # a forked interpreter's own pages, and a decoder
_BUILD_COPIES = 3  # of a batch, while it is built
_WORKER_FILES = 8  # the pipes to a worker for training, and to one for evaluation
_WORKER_LOCK_BYTES = 64 << 10  # of their queues, in /dev/shm
_MARGIN = 2  # pinned memory is rounded up to a power of two, and the heaviest sample may not be found
_SCANNED, _SCAN_S = 200, 1.0
_SMALL_QUEUE = 2  # batches. ms-swift's own loader holds as many


@dataclass(frozen=True)
class LoaderBudget:
    """The resources that one rank's loader may use."""

    cores: int
    memory: int
    shared_memory: int
    files: int  # that may still be opened

    @classmethod
    def measure(cls, local_ranks: int) -> "LoaderBudget":
        """Return one rank's share of what is free on this machine now."""
        memory, shared_memory = machine.free_memory() // local_ranks, machine.free_shared_memory() // local_ranks
        return cls(machine.cores_per_rank(local_ranks), memory, shared_memory, machine.free_files() - SPARE_FILES)


def choose(
    budget: LoaderBudget, batch_bytes: int, accumulation: int, workers: int | None, prefetch: int | None
) -> tuple[int, int]:
    """Return the number of workers and the prefetch depth. Values that are given are kept.

    The trainer fetches all `accumulation` batches of a step at once, so the queue should hold that many.
    """
    batch_bytes *= _MARGIN

    def fits(count: int, depth: int) -> bool:
        queued = (count * depth + 2) * batch_bytes
        building = count * (_WORKER_BYTES + _BUILD_COPIES * batch_bytes)
        can_start = count * _WORKER_FILES <= budget.files and count * _WORKER_LOCK_BYTES <= budget.shared_memory
        return can_start and queued + building <= budget.memory * 0.8

    counts = range(machine.most_loader_workers(budget.cores), 0, -1) if workers is None else [workers]
    for number in counts:
        depths = [prefetch] if prefetch else range(max(ceil_div(accumulation, max(number, 1)), 2), 0, -1)
        if depth := next((depth for depth in depths if fits(number, depth)), None):
            return number, depth
    return workers or 0, prefetch or 1


def size_loader(loader: MapStyleLoader, world: World, unset: Collection[str], accumulation: int) -> None:
    """Set the workers and prefetch depth on all ranks (a collective). Not for streams: workers change their order."""
    base = base_loader(loader.loader)
    has_media = loader.collator.samples.has_media
    # Text needs no workers, and a spawned one would copy the collator's model.
    context = base.multiprocessing_context or multiprocessing.get_context()
    can_start = context.get_start_method() == "fork" or base.num_workers
    workers = None if WORKERS in unset and has_media and can_start else base.num_workers
    prefetch = None if PREFETCH in unset else base.prefetch_factor
    if workers == 0 or (workers is not None and prefetch is not None):
        return
    budget = LoaderBudget.measure(world.local_size)
    batch_bytes = 0
    if has_media:
        may_be_large = math.prod(choose(budget, 0, accumulation, workers, prefetch)) > _SMALL_QUEUE
        index, typical_share = _heaviest_sample(loader, world, any(world.all_gather_list([may_be_large])))
        batch = None if index is None else _trial_batch(loader, index)
        batch_bytes = _tensor_bytes(batch) * loader.slots.layout.batch_size
        if loader.slots.grouper and not loader.collator.uint8:  # each row of a group then has its own pixels
            batch_bytes *= loader.slots.grouper.size
        # The trainer holds one step's batches while the workers fill the queue with the next step's.
        budget = replace(budget, memory=budget.memory - int(accumulation * batch_bytes * typical_share))
        if workers is None and not base.num_workers and not _can_be_sent(batch):
            workers = 0
    # The same on every rank, so that one line describes the run.
    workers, prefetch = min(world.all_gather_list([choose(budget, batch_bytes, accumulation, workers, prefetch)]))
    vars(base).update(num_workers=workers, prefetch_factor=prefetch if workers else None)
    if not workers:
        vars(base).update(persistent_workers=False, _DataLoader__multiprocessing_context=None)

    chosen = f"{count(workers, 'worker')}, prefetch {prefetch}" if workers else "0 workers"
    threads = count(machine.decoder_threads(world.local_size, workers), "decoder thread")
    size = f"; the heaviest batch takes about {batch_bytes / 2**20:.0f} MiB" if has_media else ""
    console.say(
        f"Loader: {chosen}, {threads} each. A rank has {count(budget.cores, 'core')} and "
        f"{max(budget.memory, 0) / 2**30:.1f} GiB of memory to spare{size}."
    )


def _heaviest_sample(loader: MapStyleLoader, world: World, may_measure: bool) -> tuple[int | None, float]:
    """Return the longest untrained sample (with video, if any has it), and the mean length divided by its length.

    This is a collective. If samples are encoded only when fetched, it measures as many as a short time allows.
    """
    samples, waiting = loader.collator.samples, loader.slots.waiting()
    if not len(waiting):
        return None, 0.0
    lengths = Lengths(Session.current(), world, samples, loader.collator.row_ids, None)
    scanned = np.random.default_rng(0).choice(waiting, min(len(waiting), _SCANNED), replace=False)
    if lengths.is_lazy and may_measure:
        with_media = sorted(scanned.tolist(), key=lambda index: not samples.modality(index))
        lengths.measure(np.array(with_media), _SCAN_S)
    tokens = lengths.estimates(np.arange(len(lengths.tokens)))
    longest = waiting[np.argsort(tokens[waiting])[-_SCANNED:]]

    def weight(index: int) -> tuple[bool, bool, int]:
        modality = samples.modality(index)
        return "videos" in modality, bool(modality), int(tokens[index])

    heaviest = max(np.union1d(scanned, longest).tolist(), key=weight)
    return heaviest, min(float(tokens[waiting].mean() / tokens[heaviest]), 1.0)


def _trial_batch(loader: MapStyleLoader, index: int) -> Batch:
    """Build a batch of one sample, and leave every random generator as it was.

    A framework's own collator is given blank frames, which saves a decode before the first step.
    """
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        return loader.collator([BatchSlot(index)], "count" if loader.collator.uint8 else "train")[0]
    except TrainfeedError:  # training meets it again, and reports it in its place
        return None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _can_be_sent(batch: Batch) -> bool:
    """Return whether a worker could pickle this batch. A loader without workers never has to."""
    try:
        pickle.dumps(batch)
    except Exception:
        return False
    return True


def _tensor_bytes(batch: Batch) -> int:
    if isinstance(batch, LightPixels):
        return batch.held_bytes
    if torch.is_tensor(batch):
        return int(batch.numel() * batch.element_size())
    if isinstance(batch, Mapping):
        return sum(map(_tensor_bytes, batch.values()))
    return sum(map(_tensor_bytes, batch)) if isinstance(batch, list | tuple) else 0

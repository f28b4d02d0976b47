"""Counts the tokens of samples that are encoded only when they are fetched. No video is decoded."""

import contextlib
import multiprocessing
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainfeed.balance.arrange import Numbers
from trainfeed.reading import recording
from trainfeed.rows.samples import Prompt, Samples
from trainfeed.runtime import machine
from trainfeed.runtime.session import Session

UNTRIED, FAILED = 0, -1  # in place of a count
_MAX_WORKERS = 32
_WORKER_BYTES = 2 << 30
_GRACE_S = 10.0  # for the sample that a worker is on when the time is up


def tokens_in(sample: Any) -> int:
    """Return a sample's tokens: the sum for a pack, and the longer half for a preference pair."""
    if not isinstance(sample, Mapping):
        return sum(map(tokens_in, sample))
    if isinstance(sample, Prompt):
        return sample.tokens
    return max((len(ids) for name, ids in sample.items() if name.endswith("input_ids")), default=0)


def fitting_workers(local_ranks: int) -> int:
    """Return how many processes one rank may use to encode samples. It can be 0."""
    fitting = machine.free_memory() // local_ranks // _WORKER_BYTES
    return min(machine.cores_per_rank(local_ranks), _MAX_WORKERS, fitting)


def probe(session: Session, samples: Samples, indices: Numbers, seconds: float) -> Numbers:
    """Count the tokens of `indices` in order, for as many samples as `seconds` allow.

    Forked workers do it, so a file that crashes or hangs its reader costs only an estimate, and no random generator of
    this process advances. Training reads that file again, and decides whether its row is bad.
    """
    forks, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    tokens = np.frombuffer(forks.RawArray("q", len(indices)), np.int64)
    count = min(max(fitting_workers(session.world.local_size), 1), len(indices))
    workers = []
    try:
        for first in range(count):
            share = samples, indices[first::count], tokens[first::count], deadline
            worker = forks.Process(target=_count_tokens, args=share, daemon=True)
            try:
                worker.start()
            except OSError:  # no memory or process to spare: this share stays untried
                break
            workers.append(worker)
        for worker in workers:
            worker.join(max(deadline + _GRACE_S - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        session.heartbeat.forget_the_dead()
    return tokens.copy()


def _count_tokens(samples: Samples, indices: Numbers, tokens: Numbers, deadline: float) -> None:
    torch.set_num_threads(1)
    for at, index in enumerate(indices):
        tokens[at] = FAILED
        with contextlib.suppress(Exception), recording.record("count"):
            tokens[at] = tokens_in([samples.fetch(position) for position in samples.members(int(index))]) or FAILED
        if time.monotonic() > deadline:
            return

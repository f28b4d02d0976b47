"""Finds how many tokens each sample has. These are estimates: a wrong one can only cost time."""

import contextlib
import hashlib
import json
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainfeed.balance.arrange import Numbers
from trainfeed.errors import TrainfeedError
from trainfeed.reading import recording
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import ROW_BITS, SampleRowIds, in_row_order
from trainfeed.rows.samples import Prompt, Samples
from trainfeed.runtime import console, json_files, machine
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import pack_counts, unpack_counts

if TYPE_CHECKING:
    import pyarrow

_FOLDER = "trainfeed_lengths"  # in the cache of `datasets`
_COUNT_COLUMNS = ("lengths", "length")  # ms-swift 4's; ms-swift 3's and transformers'
UNTRIED, FAILED = 0, -1  # in place of a count
_MAX_WORKERS = 32
_WORKER_BYTES = 2 << 30
_GRACE_S = 10.0  # for the sample that a worker is on when the time is up


class Lengths:
    """Holds each sample's length. A tokenized dataset has them all; a lazy one's are measured and cached on disk.

    Every rank of `world` holds the same lengths, so all ranks must call the constructor and `measure`.
    """

    def __init__(
        self, session: Session, world: World, samples: Samples, row_ids: SampleRowIds, key: str | None
    ) -> None:
        """Load the lengths that are already known.

        `row_ids` belong to `samples.base`. `key` covers all that affects tokens; with None, nothing is cached.
        """
        self._session, self._world, self._samples, self._row_ids = session, world, samples, row_ids
        self._key = None if samples.packed or row_ids.starts is not None else key
        stored = world.broadcast_from_rank0(lambda: _in_dataset(samples))
        self.is_lazy = stored is None
        # The length of each sample. A value of 0 or less means that it is not known.
        self.tokens: Numbers = world.broadcast_from_rank0(self._read_cache) if stored is None else stored

    def estimates(self, indices: Numbers) -> Numbers:
        """Return the lengths of these samples. An unknown length is replaced by the median of the others."""
        tokens = self.tokens[indices]
        is_known = tokens > 0
        if not is_known.all():
            tokens[~is_known] = np.median(tokens[is_known]) if is_known.any() else 1
        return tokens

    def untried(self, indices: Numbers) -> Numbers:
        """Return those of `indices` that no rank has tried to measure."""
        untried: Numbers = indices[self.tokens[indices] == UNTRIED]
        return untried

    def measure(self, indices: Numbers, seconds: float) -> int:
        """Measure the untried samples in order, shared among the ranks. Return how many the time allowed."""
        own = self.untried(indices)[self._world.rank :: self._world.size]
        tokens = probe(self._session, self._samples, own, seconds) if len(own) else own
        tried = [pair for pair in zip(own.tolist(), tokens.tolist(), strict=True) if pair[1] != UNTRIED]
        found = dict(self._world.all_gather_list(tried))
        self.learn(found)
        return len(found)

    def learn(self, tokens: Mapping[int, int]) -> None:
        """Record lengths by sample index, and cache them. Every rank must be given the same ones."""
        if not tokens or not self.is_lazy:
            return
        self.tokens[list(tokens)] = list(tokens.values())
        if self._world.is_rank0:
            try:
                self._write_cache()
            except OSError as error:
                console.say(f"The samples' lengths cannot be cached, so the next run will measure them again: {error}")

    def _by_source(self) -> Iterator[tuple[Path, DataSource, Numbers, Numbers]]:
        """Yield each source's cache file, the source, its samples, and their rows in it."""
        if self._key is None:
            return
        numbers = self._row_ids.ids >> ROW_BITS
        for number in np.unique(numbers).tolist():
            source, samples = self._row_ids.catalog.sources[number], np.flatnonzero(numbers == number)
            yield _file_of(source, self._key), source, samples, self._row_ids.ids[samples] - (number << ROW_BITS)

    def _read_cache(self) -> Numbers:
        tokens = np.full(len(self._samples.dataset), UNTRIED, np.int64)
        for file, source, samples, rows in self._by_source():
            tokens[samples] = _read(file, source.rows)[rows]
        return tokens

    def _write_cache(self) -> None:
        """Add the lengths to the cache files, keeping other runs' rows. Failures may be transient, so are left out."""
        for file, source, samples, rows in self._by_source():
            cached, is_known = _read(file, source.rows), self.tokens[samples] > 0
            cached[rows[is_known]] = self.tokens[samples[is_known]]
            json_files.write(file, {"source": source.name, "tokens": pack_counts(cached)})


def _file_of(source: DataSource, key: str) -> Path:
    import datasets

    parts: list[object] = [key, source.rows]
    for name in source.files or [source.name]:
        try:
            status = os.stat(name)
            parts += [os.path.abspath(name), status.st_size, status.st_mtime_ns]
        except OSError:  # a hub's name
            parts.append(name)
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
    return Path(datasets.config.HF_DATASETS_CACHE) / _FOLDER / f"{digest}.json"


def _read(file: Path, rows: int) -> Numbers:
    """Read a cache file. If it is missing or damaged, all rows are untried."""
    with contextlib.suppress(OSError, TrainfeedError, ValueError):
        return unpack_counts(str((json_files.read(file) or {}).get("tokens")), rows)
    return np.full(rows, UNTRIED, np.int64)


def _in_dataset(samples: Samples) -> Numbers | None:
    """Return the lengths from the columns of a tokenized or measured dataset, or None if it has no such column."""
    base = samples.base
    if not hasattr(base, "select_columns"):
        return None
    columns = (_in_column(name, base.data.column(name)) for name in base.column_names)
    found = [tokens for tokens in columns if tokens is not None]
    if not found:
        return None
    tokens: Numbers = in_row_order(base, np.max(found, axis=0).astype(np.int64).clip(min=1))
    if samples.packed:
        return np.array([tokens[samples.members(index)].sum() for index in range(len(samples.dataset))], np.int64)
    return tokens


def _in_column(name: str, values: "pyarrow.ChunkedArray") -> Numbers | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    is_list = pa.types.is_list(values.type) or pa.types.is_large_list(values.type)
    if name.endswith("input_ids") and is_list:
        return np.asarray(pc.list_value_length(values).fill_null(0))
    if name not in _COUNT_COLUMNS or not pa.types.is_integer(values.type.value_type if is_list else values.type):
        return None
    if not is_list:
        return np.asarray(values.fill_null(0))
    longest = np.zeros(len(values), np.int64)
    np.maximum.at(longest, np.asarray(pc.list_parent_indices(values)), np.asarray(pc.list_flatten(values).fill_null(0)))
    return longest


def tokens_in(sample: Any) -> int:
    """Return a sample's tokens: the sum for a pack, and the longer half for a preference pair."""
    if not isinstance(sample, Mapping):
        return sum(map(tokens_in, sample))
    if isinstance(sample, Prompt):
        return sample.tokens
    return max((len(ids) for name, ids in sample.items() if name.endswith("input_ids")), default=0)


def max_encoders(local_ranks: int) -> int:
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
    count = min(max(max_encoders(session.world.local_size), 1), len(indices))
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

"""Shares a read with the next row that asks for the same frames, and with the rank's other loader workers.

`RecentReads` keeps the last reads of one process. `WorkerCoordinator` works through files in the rank's scratch folder,
where a failure costs only speed:

- Reads: the first worker locks a file named after the read. Another that finds it locked writes a byte there, to ask
  for the result, and waits. So a read that nobody else wants writes nothing, and the file is gone once its last reader
  closes it.
- Cores: each busy decoder thread is an empty file in a shared folder, so that a long read can borrow the idle cores.
"""

import contextlib
import fcntl
import math
import os
import pickle
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Generic, Literal, TypeVar

import psutil

from trainfeed.runtime import machine
from trainfeed.runtime.session import Session

T = TypeVar("T")

# The latest read is kept whatever its size, until another begins.
MAX_BYTES = 256 << 20
MAX_READS = 4
_ASKED = b"?"
_POLL_S = 0.005


@dataclass
class _Entry(Generic[T]):
    size: int
    is_held: bool = False  # kept even beyond the limits
    value: T | None = None
    reading: threading.Lock = field(default_factory=threading.Lock)


class RecentReads(Generic[T]):
    """A small LRU cache of reads. It works only inside `sharing`, for all threads: GRPO encodes in a thread pool."""

    def __init__(self) -> None:
        self.is_sharing = False
        self._holds_all = False
        self._entries: OrderedDict[str, _Entry[T]] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def sharing(self, hold_all: bool) -> Iterator[None]:
        """Turn the cache on. With `hold_all`, no read that is used in this context is evicted until it ends."""
        outer = self.is_sharing, self._holds_all
        self.is_sharing, self._holds_all = True, hold_all or self._holds_all
        try:
            yield
        finally:
            with self._lock:
                self.is_sharing, self._holds_all = outer
                for entry in self._entries.values():
                    entry.is_held &= self._holds_all

    def share(self, key: str, size: int, read: Callable[[], T]) -> T:
        """Return the kept result for `key`, or call `read`. A thread waits if another is reading the same key.

        Args:
            key: Names the read. It must change when the content does.
            size: The bytes that the result takes.
            read: Its errors are not kept. Callers must not write to its result.
        """
        if not self.is_sharing:
            return read()
        with self._lock:
            if key not in self._entries:
                self._make_room(size)
                self._entries[key] = _Entry(size)
            self._entries.move_to_end(key)
            entry = self._entries[key]
            entry.is_held = self._holds_all
        with entry.reading:
            if entry.value is None:
                entry.value = read()
            return entry.value

    def _make_room(self, size: int) -> None:
        """Evict entries. This runs before the read, so that old and new frames are never in memory together."""
        total = size + sum(entry.size for entry in self._entries.values())
        for key, entry in list(self._entries.items()):
            if not entry.is_held and (total > MAX_BYTES or len(self._entries) >= MAX_READS):
                total -= entry.size
                del self._entries[key]


def read_once(path: Path, read: Callable[[], T], timeout_s: float) -> T:
    """Return the result of `read`, from this worker or another. If the other fails, dies or is too slow, read here.

    Args:
        path: Names the read. Its folder must be private to the run, since it holds pickles.
        read: Does the read.
        timeout_s: How long to wait for another worker.
    """
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(exist_ok=True)
            file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0))
            is_first = _lock(file, fcntl.LOCK_EX) and not _is_answered(file)
            if not is_first and _await_answer(file, timeout_s):
                with _answer(file, "rb") as answer:
                    received: T = pickle.load(answer)
                return received
        except (OSError, EOFError, pickle.UnpicklingError):  # such as a full disk, which costs only the sharing
            is_first = False
        if not is_first:
            return read()
        stack.callback(_remove, path)
        result = read()
        with contextlib.suppress(OSError):
            if os.fstat(file.fileno()).st_size:
                with _answer(file, "wb") as answer:
                    pickle.dump(result, answer, protocol=5)
        return result


@contextmanager
def first_or_after(path: Path, timeout_s: float) -> Iterator[None]:
    """Run a block at once in the first process that locks `path`. The others wait for it, and then run side by side."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # such as a cache that is read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "a+b"))
            if _lock(file, fcntl.LOCK_EX):
                stack.callback(_remove, path)
            else:
                _await_unlocked(file, timeout_s)
        yield


def _answer(file: BinaryIO, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Open the part of the file that holds the result. It is buffered, since a raw read or write may stop early."""
    file.seek(len(_ASKED))
    return open(file.fileno(), mode, closefd=False)


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_answered(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_size > len(_ASKED)


def _await_answer(file: BinaryIO, timeout_s: float) -> bool:
    os.pwrite(file.fileno(), _ASKED, 0)
    return _await_unlocked(file, timeout_s) and _is_answered(file)


def _await_unlocked(file: BinaryIO, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not _lock(file, fcntl.LOCK_SH):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class SpareCores:
    """Counts a rank's idle cores, so that a long read can borrow them. `cores` is the total for all its workers."""

    def __init__(self, folder: Path, cores: int) -> None:
        self._folder, self._cores = folder, cores

    def balance(self) -> int:
        """Return how many cores are idle. A negative number says how many borrowed cores must be given back."""
        try:
            owners = [int(name.partition("-")[0]) for name in os.listdir(self._folder)]
        except OSError:
            return 0
        return self._cores - sum(map(psutil.pid_exists, owners))  # a killed worker leaves its files

    @contextlib.contextmanager
    def using(self, threads: int) -> Iterator[None]:
        """Mark `threads` cores as busy for the length of a `with` block."""
        marks = [self._folder / f"{os.getpid()}-{uuid.uuid4().hex}" for _ in range(threads)]
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            for mark in marks:
                mark.touch()
        try:
            yield
        finally:
            for mark in marks:
                _remove(mark)


class WorkerCoordinator:
    """Shares reads and cores among a rank's loader workers, if there are several."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def _folder(self, name: str) -> Path | None:
        """Return a folder that the workers share, or None for a process that reads alone."""
        scratch = self._session.heartbeat.folder
        return Path(scratch, name) if scratch and machine.loader_workers() > 1 else None

    def read_once(self, key: str, read: Callable[[], T], seconds_left: float | None) -> T:
        """Return the result of `read`, or that of another worker that is reading `key` now."""
        folder = self._folder("reads")
        if folder is None:
            return read()
        # Wait for all the time that is left: the other began first, so a read begun here would end later, or too late.
        return read_once(folder / key, read, math.inf if seconds_left is None else seconds_left)

    def cores(self) -> SpareCores | None:
        """Return the rank's spare cores, or None for a process that reads alone."""
        folder = self._folder("cores")
        if folder is None:
            return None
        cores = machine.cores_per_rank(self._session.world.local_size)
        shares = machine.loader_workers() * self._session.decoder_threads()
        # One core is left to the training loop, unless the workers' own shares take it.
        return SpareCores(folder, min(max(cores - 1, shares), cores))

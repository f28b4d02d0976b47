"""Keeps the frames that a process has just read, for the next row or micro-batch that asks for the same ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

# The latest read is kept whatever its size, until another begins.
MAX_BYTES = 256 << 20
MAX_READS = 4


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

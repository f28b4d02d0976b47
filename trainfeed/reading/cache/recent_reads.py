"""The frames that a process has just read, kept for the next row or pass that asks for the same ones."""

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
    is_held: bool = False  # beyond the limits
    value: T | None = None
    reading: threading.Lock = field(default_factory=threading.Lock)


class RecentReads(Generic[T]):
    """Shares and keeps only inside `sharing`, which covers every thread: GRPO encodes its generations in a pool."""

    def __init__(self) -> None:
        self.is_sharing = False
        self._holds_all = False
        self._entries: OrderedDict[str, _Entry[T]] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def sharing(self, hold_all: bool) -> Iterator[None]:
        """With `hold_all`, the limits drop nothing that is used in here, until it ends."""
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
        """What `read` gave for `key`, which must change with the content. A thread waits for another's read of it.

        Args:
            key: Names the read.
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
        """Before the read, so that what goes and what comes are never in memory together."""
        total = size + sum(entry.size for entry in self._entries.values())
        for key, entry in list(self._entries.items()):
            if not entry.is_held and (total > MAX_BYTES or len(self._entries) >= MAX_READS):
                total -= entry.size
                del self._entries[key]

"""Stores checksummed entries in a folder that many processes and hosts can share. Its failures never raise."""

import contextlib
import hashlib
import io
import json
import logging
import os
import re
import struct
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock

from trainfeed.runtime.upgrade import UNCHECKED_FRAME_CACHE_MAGIC

logger = logging.getLogger("trainfeed")
T = TypeVar("T")
Gather = Callable[[Iterable[memoryview], int], memoryview]  # joins pieces, given their total size

FORMAT_VERSION = 1
_HEADER = struct.Struct("<4s32sIQI")  # magic, key, bytes of JSON, bytes of payload, CRC-32 of both
_MAGIC = b"TFC2"
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32}\.part|\.entry|\.lock)")
_MAX_PEEK_BYTES = 1 << 20
_PIECE_BYTES = 512 << 10  # it stays in the core's cache from being read to being checked and copied
_COUNTER = re.compile(r"(\d{1,18}) (\d{1,18})")  # bytes used, and when they were last counted
_LOCK_WAIT_S = 5
_RECOUNT_S = 600
_DEAD_WRITER_S = 3600
UNUSED_S = 7 * 86400
_INVALID_ENTRY = (ValueError, struct.error, RecursionError)  # the last from JSON that is nested too deep


def key_of(*parts: object) -> str:
    """Return the cache key for some JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _header(file: io.BufferedReader, key: str) -> tuple[int, int, int, bool]:
    """Return the bytes of JSON, the bytes of payload, the checksum, and whether the entry has been checked."""
    magic, stored_key, meta_bytes, payload_bytes, checksum = _HEADER.unpack(file.read(_HEADER.size))
    is_complete = os.fstat(file.fileno()).st_size == _HEADER.size + meta_bytes + payload_bytes
    if not is_complete or magic not in (_MAGIC, UNCHECKED_FRAME_CACHE_MAGIC) or stored_key.hex() != key:
        raise ValueError("not this key's entry")
    return meta_bytes, payload_bytes, checksum, magic == _MAGIC


def _checked_pieces(file: io.BufferedReader, meta: bytes, size: int, checksum: int) -> Iterator[memoryview]:
    """Yield the payload in pieces, each valid until the next. Raise ValueError at the end if the checksum is wrong."""
    buffer, found = memoryview(bytearray(min(size, _PIECE_BYTES))), zlib.crc32(meta)
    while size and (count := file.readinto(buffer[:size])):
        size, found = size - count, zlib.crc32(buffer[:count], found)
        yield buffer[:count]
    if size or found != checksum:
        raise ValueError("not as it was written")


def gather_private(pieces: Iterable[memoryview], size: int) -> memoryview:
    """Join the pieces in this process's private memory."""
    joined, start = np.empty(size, np.uint8).data, 0
    for piece in pieces:
        joined[start : start + len(piece)] = piece
        start += len(piece)
    return joined


class FrameCache:
    """The frame cache on disk. When full, it stops adding: eviction would give a shuffled dataset almost no hits."""

    def __init__(self, folder: str, limit_bytes: float) -> None:
        self.root = Path(folder) / f"trainfeed-v{FORMAT_VERSION}"
        self.limit_bytes = limit_bytes
        self._has_warned = False

    def _path(self, key: str) -> Path:
        return self.root / key[:2] / f"{key}.entry"

    def lock_path(self, key: str) -> Path:
        """Return the file that a process can lock while it makes an entry."""
        return self._path(key).with_suffix(".lock")

    def has(self, key: str) -> bool:
        """Return whether an entry exists."""
        return os.path.isfile(self._path(key))

    def load(
        self,
        key: str,
        parse: Callable[[object, memoryview], T],
        max_bytes: int,
        gather: Gather = gather_private,
        is_current: Callable[[T], bool] = lambda _: False,
    ) -> T | None:
        """Return `parse(json, payload)` for an entry, or None for a miss. An invalid entry is deleted.

        An earlier release's entry is deleted too, unless `is_current` accepts it. It is then marked as checked.
        """
        try:
            with open(self._path(key), "rb") as file:
                meta_bytes, payload_bytes, checksum, is_checked = _header(file, key)
                if meta_bytes + payload_bytes > max_bytes:
                    raise ValueError("too large")
                meta = file.read(meta_bytes)
                payload = gather(_checked_pieces(file, meta, payload_bytes, checksum), payload_bytes)
            found = parse(json.loads(meta), payload)
        except OSError:
            return None
        except _INVALID_ENTRY:
            self.discard(key)
            return None
        if not is_checked:
            if not is_current(found):
                self.discard(key)
                return None
            with contextlib.suppress(OSError), open(self._path(key), "r+b") as entry:
                entry.write(_MAGIC)  # the checksum does not cover it
        self._mark_in_use(key)
        return found

    def peek(self, key: str) -> object:
        """Return only the JSON of a checked entry, or None. The checksum is ignored: it needs the whole payload."""
        try:
            with open(self._path(key), "rb") as file:
                meta_bytes, _, _, is_checked = _header(file, key)
                meta = json.loads(file.read(min(meta_bytes, _MAX_PEEK_BYTES)))
        except (OSError, *_INVALID_ENTRY):
            return None
        self._mark_in_use(key)
        return meta if is_checked else None

    def _mark_in_use(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(key))

    def discard(self, key: str) -> None:
        """Delete an entry, if it exists."""
        with contextlib.suppress(OSError):
            size = self._path(key).stat().st_size
            self._path(key).unlink()
            self._reserve(-size)

    def put(self, key: str, meta: object, payload: bytes | bytearray | memoryview) -> None:
        """Add an entry atomically, unless it exists or the cache is full."""
        text, path = json.dumps(meta).encode(), self._path(key)
        checksum = zlib.crc32(payload, zlib.crc32(text))
        header = _HEADER.pack(_MAGIC, bytes.fromhex(key), len(text), len(payload), checksum)
        size = len(header) + len(text) + len(payload)
        part = path.with_name(f"{key}.{uuid.uuid4().hex}.part")
        reserved = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self.has(key) or not (reserved := self._reserve(size)):
                return
            with open(part, "wb") as file:
                file.writelines([header, text, payload])
            os.replace(part, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                part.unlink(missing_ok=True)
                if reserved:
                    self._reserve(-size)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Cannot write to the frame cache %r, so videos are decoded: %s", str(self.root), error)

    def used_bytes(self) -> int:
        """Return the total size of the cache's files."""
        return sum(status.st_size for _, status in self._own_files())

    def _reserve(self, size: int) -> bool:
        counter = self.root / "usage"
        with FileLock(self.root / "usage.lock", timeout=_LOCK_WAIT_S):
            counted = None
            with contextlib.suppress(OSError, ValueError):
                counted = _COUNTER.fullmatch(counter.read_text())
            used, counted_at = map(int, counted.groups()) if counted else (self._recount(), int(time.time()))
            # Killed writers and deleted entries make the counter too high, which matters only once it says "full".
            if used + size > self.limit_bytes and abs(time.time() - counted_at) > _RECOUNT_S:
                used, counted_at = self._recount(), int(time.time())
            fits = size < 0 or used + size <= self.limit_bytes
            counter.write_text(f"{max(used + size, 0) if fits else used} {counted_at}")
        return fits

    def _recount(self) -> int:
        """Delete what dead writers left and what has long gone unused, and count the rest.

        The rest stays even over the limit: another run with a higher limit may be using it.
        """
        used = 0
        for path, status in self._own_files():
            used += status.st_size
            if time.time() - status.st_mtime > (_DEAD_WRITER_S if path.suffix == ".part" else UNUSED_S):
                with contextlib.suppress(OSError):
                    path.unlink()
                    used -= status.st_size
        return used

    def _own_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.root.glob("[0-9a-f][0-9a-f]/*"):
            if _OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    yield path, path.lstat()

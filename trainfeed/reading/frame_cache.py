"""A folder of checksummed entries that many processes and hosts can share. No failure of it is ever an error."""

import contextlib
import hashlib
import json
import logging
import os
import re
import struct
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

logger = logging.getLogger("trainfeed")

FORMAT_VERSION = 1
_HEADER = struct.Struct("<4s32sIQI")  # magic, key, bytes of JSON, bytes of payload, CRC-32 of both
_MAGIC = b"TFC1"
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32}\.part|\.entry)")
_LOCK_WAIT_S = 5
_RECOUNT_S = 600
_DEAD_WRITER_S = 3600
UNUSED_S = 7 * 86400


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class FrameCache:
    """Once full, it keeps what it has: evicting for each newcomer would give a shuffled dataset almost no hits."""

    def __init__(self, folder: str, limit_bytes: float) -> None:
        self.root = Path(folder) / f"trainfeed-v{FORMAT_VERSION}"
        self.limit_bytes = limit_bytes
        self._has_warned = False

    def _path(self, key: str) -> Path:
        return self.root / key[:2] / f"{key}.entry"

    def has(self, key: str) -> bool:
        return os.path.isfile(self._path(key))

    def get(self, key: str) -> tuple[dict[str, Any], bytearray] | None:
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                magic, stored_key, meta_bytes, payload_bytes, checksum = _HEADER.unpack(file.read(_HEADER.size))
                whole = os.fstat(file.fileno()).st_size == _HEADER.size + meta_bytes + payload_bytes
                if not whole or (magic, stored_key.hex()) != (_MAGIC, key):
                    raise ValueError
                meta, payload = file.read(meta_bytes), bytearray(payload_bytes)
                if file.readinto(payload) != payload_bytes or zlib.crc32(payload, zlib.crc32(meta)) != checksum:
                    raise ValueError
        except OSError:
            return None
        except (ValueError, struct.error):
            with contextlib.suppress(OSError):
                size = path.stat().st_size
                path.unlink()
                self._reserve(-size)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as in use
        return json.loads(meta), payload

    def put(self, key: str, meta: dict[str, Any], payload: bytes | memoryview) -> None:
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
        return sum(status.st_size for _, status in self._own_files())

    def _reserve(self, size: int) -> bool:
        counter = self.root / "usage"
        with FileLock(self.root / "usage.lock", timeout=_LOCK_WAIT_S):
            try:
                used, counted_at = map(int, counter.read_text().split())
            except (OSError, ValueError):
                used, counted_at = self._recount(), int(time.time())
            # Killed writers and deleted entries make the counter too high, which matters only once it says "full".
            if used + size > self.limit_bytes and abs(time.time() - counted_at) > _RECOUNT_S:
                used, counted_at = self._recount(), int(time.time())
            fits = size < 0 or used + size <= self.limit_bytes
            counter.write_text(f"{max(used + size, 0) if fits else used} {counted_at}")
        return fits

    def _recount(self) -> int:
        """Delete what dead writers left, what has long gone unused, and what is over a lowered limit."""
        files = sorted(self._own_files(), key=lambda file: file[1].st_mtime)
        used = sum(status.st_size for _, status in files)
        for path, status in files:
            is_part = path.suffix == ".part"
            expired = time.time() - status.st_mtime > (_DEAD_WRITER_S if is_part else UNUSED_S)
            if expired or (used > self.limit_bytes and not is_part):
                with contextlib.suppress(OSError):
                    path.unlink()
                    used -= status.st_size
        return used

    def _own_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.root.glob("[0-9a-f][0-9a-f]/*"):
            if _OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    yield path, path.lstat()

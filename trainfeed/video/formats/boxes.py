"""Parses the boxes that an MP4 file is made of (ISO/IEC 14496-12), without trusting any length or count in them."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainfeed.video.sources.watched_file import WatchedFile

_MAX_BOX_BYTES = 256 << 20
_HEADER = struct.Struct(">I4s")


class BadBox(Exception):
    """Signals that a box is missing, repeated, or shorter than it says."""


@dataclass(frozen=True)
class ByteRange:
    """Says where a top-level box's content lies. In a file that was cut short, it can end after the file does."""

    name: bytes
    start: int
    end: int


def top_level(file: WatchedFile, size: int) -> Iterator[ByteRange]:
    """Yield the top-level boxes of a file of `size` bytes, up to the first invalid header."""
    position = 0
    while position < size:
        header = file.read_at(position, 16)
        length, name, header_bytes = int.from_bytes(header[:4], "big"), header[4:8], 8
        if length == 1:
            length, header_bytes = int.from_bytes(header[8:], "big"), 16
        elif length == 0:  # to the end of the file
            length = size - position
        if len(header) < header_bytes or length < header_bytes:
            return
        yield ByteRange(name, position + header_bytes, position + length)
        position += length


@dataclass(frozen=True)
class Box:
    """Holds a box's content in memory. Its methods raise BadBox if the content is invalid."""

    data: memoryview
    _found: dict[bytes, list["Box"]] = field(default_factory=dict)  # children, by name

    @classmethod
    def read(cls, file: WatchedFile, extent: ByteRange, size: int) -> "Box":
        """Read a top-level box from a file of `size` bytes."""
        if extent.end > size or extent.end - extent.start > _MAX_BOX_BYTES:
            raise BadBox
        return cls(memoryview(file.read_at(extent.start, extent.end - extent.start)))

    def children(self, wanted: bytes) -> list["Box"]:
        """Return the boxes named `wanted` that lie directly in this one."""
        if wanted not in self._found:
            self._found[wanted] = list(self._search(wanted))
        return self._found[wanted]

    def _search(self, wanted: bytes) -> Iterator["Box"]:
        data, position = self.data, 0
        while position + 8 <= len(data):
            length, name = _HEADER.unpack_from(data, position)
            if not 8 <= length <= len(data) - position:
                raise BadBox
            if name == wanted:
                yield Box(data[position + 8 : position + length])
            position += length

    def has(self, name: bytes) -> bool:
        """Return whether a box of this name lies directly in this one."""
        return bool(self.children(name))

    def child(self, *path: bytes) -> "Box":
        """Return the only box at `path` below this one."""
        box = self
        for name in path:
            found = box.children(name)
            if len(found) != 1:
                raise BadBox
            box = found[0]
        return box

    def number(self, offset: int, size: int = 4, signed: bool = False) -> int:
        """Return the big-endian integer of `size` bytes at `offset`."""
        if offset + size > len(self.data):
            raise BadBox
        return int.from_bytes(self.data[offset : offset + size], "big", signed=signed)

    @property
    def time_bytes(self) -> int:
        """Return the size of the times and dates in a box that starts with its version."""
        return 8 if self.number(0, 1) == 1 else 4

    def after_dates(self) -> int:
        """Return the field after a header's two dates: a time scale, or a track's id."""
        return self.number(4 + 2 * self.time_bytes)

    def table(self, columns: int, kind: str = ">u4", count_at: int = 4) -> NDArray[np.int64]:
        """Return the rows that follow a count. The count is checked against the box before anything is allocated."""
        rows, start = self.number(count_at), count_at + 4
        if start + rows * columns * np.dtype(kind).itemsize > len(self.data):
            raise BadBox
        return np.frombuffer(self.data, kind, rows * columns, start).astype(np.int64).reshape(rows, columns)

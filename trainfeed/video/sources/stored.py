"""Defines the interface of a file or folder that has no plain path: in an archive, an object store or a table."""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

# A file's unique name, its size in bytes, and two numbers that change when the file does.
# For a plain file: its path, its size, and the times of the last write and change in nanoseconds.
Identity = tuple[str, int, int, int]
Stamp = tuple[int, int, int]  # an identity without the name
BinaryFile = io.RawIOBase | io.BufferedIOBase


def stamp_of(status: os.stat_result) -> Stamp:
    """Return a file's size, and the times of its last write and change in nanoseconds."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Stored(ABC):
    """Stands for a file or folder that has no plain path.

    It is cheap to make and keeps nothing open. Its methods raise OSError, which `read_errors.fault_of` classifies.
    """

    name: str  # for messages, so without secrets. It ends as the file's own name does: FFmpeg reads the extension
    holder: str | None = None  # the plain file that it lies in, if there is one

    @abstractmethod
    def open(self) -> BinaryFile:
        """Return a new seekable file at position 0, which the caller closes."""

    @abstractmethod
    def identity(self) -> Identity | None:
        """Return a value that changes whenever the content does, or None if unknown. Every cache key includes it."""

    def verify(self) -> None:  # noqa: B027
        """Raise unless the content has the checksum that is stored with it, if any. It may read the whole file."""

    def is_folder(self) -> bool:
        return False

    def files(self) -> Sequence["Stored"]:
        """Return the files directly in this folder, in any order."""
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))


class SizedFile(io.RawIOBase):
    """Keeps the position in a file of known size. A subclass adds `readinto`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

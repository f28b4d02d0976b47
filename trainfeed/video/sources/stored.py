"""A file or folder that is not a plain path: a member of an archive, an object in a store, bytes in a table."""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

# A name that tells it from every other file, its size in bytes, and two numbers that change when it does.
# Of a plain file: its path, its size, and the times of the last write and change in nanoseconds.
Identity = tuple[str, int, int, int]
BinaryFile = io.RawIOBase | io.BufferedIOBase


class Stored(ABC):
    """Cheap to make, and holds nothing open. Its methods raise OSError, whose errno `faults.fault_of` judges."""

    name: str  # for messages, so without secrets. It ends as the file's own name does: FFmpeg reads the extension
    holder: str | None = None  # the plain file that it lies in, if there is one

    @abstractmethod
    def open(self) -> BinaryFile:
        """A new seekable file at position 0, which the caller closes."""

    @abstractmethod
    def identity(self) -> Identity | None:
        """Changes whenever the content does; None when that cannot be told. It is part of every cache key."""

    def verify(self) -> None:  # noqa: B027
        """Raise unless the content has the checksum that is stored with it, if any. It may read the whole file."""

    def is_folder(self) -> bool:
        return False

    def files(self) -> Sequence["Stored"]:
        """The files directly in a folder, in any order."""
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

"""Provides the file object that FFmpeg reads through, which tells a storage failure from the end of the video."""

import errno
import io
import os
from collections.abc import Callable

# The position is at fault, not the storage. FFmpeg tries such seeks while probing, and on damaged files.
_IMPOSSIBLE_SEEK = (errno.EINVAL, errno.EOVERFLOW, errno.ESPIPE)


class WatchedFile:
    """Wraps a file so that it never raises: a failure goes to `report`, and the file seems to end there.

    PyAV would keep an exception until some later call of that thread, and print each further one to stderr, while the
    demuxer carries on as if the file were damaged.
    """

    def __init__(self, file: io.RawIOBase | io.BufferedIOBase, name: str, report: Callable[[Exception], None]) -> None:
        self.name = name  # FFmpeg knows some formats by their extension
        self._file = file
        self._report = report
        self._failed = False

    def read(self, size: int, /) -> bytes:
        if self._failed:
            return b""
        try:
            return self._file.read(size) or b""
        except Exception as error:
            self._fail(error)
            return b""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        """Return the new position, or -1."""
        try:
            return self._file.seek(offset, whence)
        except (OverflowError, ValueError):  # how files in memory refuse a position
            return -1
        except Exception as error:
            if getattr(error, "errno", None) not in _IMPOSSIBLE_SEEK:
                self._fail(error)
            return -1

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)

    def seekable(self) -> bool:
        return self._file.seekable()

    def size(self) -> int:
        """Return the size in bytes, or -1 if the file has none. This moves the position."""
        return self.seek(0, os.SEEK_END)

    def read_at(self, position: int, size: int) -> bytes:
        """Return `size` bytes from `position` on, or fewer at the end of the file."""
        if self.seek(position) < 0:
            return b""
        data = self.read(size)
        while len(data) < size and (more := self.read(size - len(data))):
            data += more
        return data

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failed = True
        self._report(error)

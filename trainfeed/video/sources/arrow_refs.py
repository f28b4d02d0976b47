"""Makes and resolves references to video bytes in a table, so that a row can be copied without its bytes.

    trainfeed-bytes:1:OFFSET,SIZE,FILE_SIZE,FILE:LABEL    bytes of an Arrow file
    trainfeed-bytes:1:BASE64:LABEL                        the bytes themselves, where no file holds them

FILE and LABEL are percent-encoded. A fragment may follow, as after any name.
"""

import base64
import errno
import functools
import hashlib
import io
import os
import re
from typing import Any
from urllib.parse import quote, unquote

from trainfeed.video.sources.stored import BinaryFile, Identity, SizedFile, Stored

MARK = "trainfeed-bytes:"
FORMAT_VERSION = 1
_START = f"{MARK}{FORMAT_VERSION}:"
_IN_FILE = re.compile(r"(\d{1,18}),(\d{1,18}),(\d{1,18}),(.+)")
_IN_TEXT = re.compile(rf"{MARK}\d+:[^:\s'\"]*:?")
_quoted = functools.partial(quote, errors="surrogateescape")
_unquoted = functools.partial(unquote, errors="surrogateescape")


def is_reference(text: object) -> bool:
    """Return whether `text` is a reference to bytes, of any format version."""
    return isinstance(text, str) and text.startswith(MARK)


def to_file(path: str, file_size: int, offset: int, size: int, label: str) -> str:
    """Return a reference to `size` bytes at `offset` in the Arrow file `path`."""
    return f"{_START}{offset},{size},{file_size},{_quoted(path)}:{_quoted(label)}"


def holding(data: bytes, label: str) -> str:
    """Return a reference that contains `data` itself."""
    return f"{_START}{base64.b64encode(data).decode()}:{_quoted(label)}"


def shown(text: str) -> str:
    """Return a reference's label, with any fragment."""
    return "".join(map(_unquoted, text.split(":", 3)[3:])) or MARK


def without_bytes(message: str) -> str:
    """Return `message` with each reference in it shortened to its label."""
    return _IN_TEXT.sub("", message)


def resolved(text: str) -> Stored:
    """Return the file that a reference names. Raise OSError if the reference is invalid."""
    if not text.startswith(_START):
        raise OSError("it refers to bytes in a way that this trainfeed does not know (upgrade trainfeed)")
    place, _, label = text[len(_START) :].partition(":")
    if "#" in label:
        return _WithFragment(_unquoted(label))
    if found := _IN_FILE.fullmatch(place):
        return InFile(_unquoted(label), _unquoted(found[4]), int(found[3]), int(found[1]), int(found[2]))
    try:
        return InMemory(_unquoted(label), base64.b64decode(place, validate=True))
    except ValueError:
        raise OSError("its reference to bytes is damaged") from None


class _WithFragment(Stored):
    """Stands for a reference that still has its fragment. It never exists, so the reader removes the fragment."""

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self) -> BinaryFile:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def identity(self) -> None:
        return None


class InMemory(Stored):
    """Reads a video whose bytes are in memory."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self._data = name, data

    def open(self) -> BinaryFile:
        return io.BytesIO(self._data)

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def identity(self) -> Identity:
        return f"sha256:{self._digest}", len(self._data), 0, 0


class InFile(Stored):
    """Reads a video whose bytes lie inside an Arrow file."""

    holder: str

    def __init__(self, name: str, holder: str, holder_size: int, offset: int, size: int) -> None:
        self.name, self.holder, self.holder_size = name, holder, holder_size
        self.offset, self.size = offset, size

    def status(self) -> os.stat_result:
        """Return `os.stat` of the Arrow file. Raise OSError if it is not the file that the reference was made for."""
        advice = "whatever was made from that dataset, such as a tokenized_path, must be made again"
        try:
            status = os.stat(self.holder)
        except FileNotFoundError:
            cause = f"its bytes were in {self.holder!r}, a file of `datasets` that is gone ({advice})"
            raise FileNotFoundError(errno.ENOENT, cause) from None
        if status.st_size != self.holder_size:
            raise OSError(f"its bytes were in {self.holder!r}, which has changed ({advice})")
        return status

    def identity(self) -> Identity:
        status = self.status()
        return f"{self.holder}/{self.offset}", self.size, status.st_mtime_ns, status.st_ctime_ns

    def open(self) -> BinaryFile:
        self.status()
        return _ByteSlice(io.FileIO(self.holder), self.offset, self.size)


class _ByteSlice(SizedFile):
    def __init__(self, file: io.FileIO, offset: int, size: int) -> None:
        super().__init__(size)
        self._file, self._offset = file, offset

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: self._size - self._position]) or 0
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()

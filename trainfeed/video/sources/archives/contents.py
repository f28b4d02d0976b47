"""Describes what an archive holds, and presents a member's bytes as a seekable file, in every format."""

import bisect
import errno
import io
import threading
import unicodedata
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, NamedTuple, cast

from trainfeed.video.sources.stored import SizedFile

Parts = tuple[str, ...]  # a path, split at each slash
# plain and gzip: in a tar, where the offset is that of the bytes. stored and deflated: in a zip, that of their header.
Packing = Literal["folder", "plain", "gzip", "stored", "deflated"]

CUT_SHORT = "the archive is cut short inside it (download the archive again)"
_KEPT_BYTES = 32 << 20  # of one member, inflated: a video is opened several times for one read


class Entry(NamedTuple):
    """Describes one file in an archive."""

    name: str
    packing: Packing
    offset: int = 0
    size: int = 0
    flaw: str = ""  # why it cannot be read
    version: int = 0  # its checksum, or else its time


class SeekPoint(NamedTuple):
    """Describes a position in a gzip file from which it can be inflated."""

    start: int  # among the inflated bytes
    offset: int  # of the first whole byte, in the file
    bits: int  # how many bits before that byte it begins
    window: bytes  # the inflated bytes before it, deflated


@dataclass
class Listing:
    """Holds the result of listing one archive."""

    entries: list[Entry] = field(default_factory=list)  # files, in the archive's order
    points: list[SeekPoint] = field(default_factory=list)
    flaw: str = ""  # of the archive as a whole, in words that follow its name


def damaged(cause: object) -> OSError:
    """Return the error for bytes that were read correctly but are wrong, so that a retry cannot help."""
    return OSError(errno.EBADMSG, f"its archive is damaged there: {cause}")


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from `offset` on."""
    file.seek(offset)
    return file.read(size)


def link_flaw(target: str = "") -> str:
    """Return the reason why a link cannot be read."""
    return f"it is a link{f' to {target!r}' if target else ''}, and links in archives are never followed"


def parts_of(path: str) -> Parts:
    """Split and normalize a path: Windows writes backslashes, and macOS splits accents off. Only leading `..` stay."""
    text = unicodedata.normalize("NFC", path.encode(errors="replace").decode())
    parts: list[str] = []
    for part in text.replace("\\", "/").split("/"):
        if part == ".." and parts and parts[-1] != "..":
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return tuple(parts)


class MemberContents(ABC):
    """Reads a member's bytes. It holds no file, so all the open files of one member can share it."""

    def __init__(self, offset: int, size: int) -> None:
        self.offset, self.size = offset, size

    @abstractmethod
    def read_into(self, view: memoryview, archive: BinaryIO, position: int) -> int:
        """Fill the start of `view` with the bytes from `position` on, and return their number."""


class Plain(MemberContents):
    """Reads a member that is not compressed."""

    def read_into(self, view: memoryview, archive: BinaryIO, position: int) -> int:
        archive.seek(self.offset + position)
        return cast(io.RawIOBase, archive).readinto(view) or 0


class BlockContents(MemberContents):
    """Inflates a member one block at a time, and keeps the latest blocks."""

    def __init__(self, offset: int, size: int, starts: Sequence[int]) -> None:
        super().__init__(offset, size)
        self._starts = starts  # of each block, from the member's start
        self._kept: OrderedDict[int, bytes] = OrderedDict()
        self._lock = threading.Lock()

    @abstractmethod
    def _inflate(self, archive: BinaryIO, block: int) -> bytes: ...

    def _length(self, block: int) -> int:
        end = self._starts[block + 1] if block + 1 < len(self._starts) else self.size
        return min(end, self.size) - self._starts[block]

    def _keep(self, block: int, data: bytes) -> None:
        self._kept[block] = data
        while len(self._kept) > 1 and sum(map(len, self._kept.values())) > _KEPT_BYTES:
            self._kept.popitem(last=False)

    def read_into(self, view: memoryview, archive: BinaryIO, position: int) -> int:
        block = bisect.bisect(self._starts, position) - 1
        with self._lock:
            if block not in self._kept:
                self._keep(block, self._inflate(archive, block))
            self._kept.move_to_end(block)
            data = memoryview(self._kept[block])[position - self._starts[block] :][: len(view)]
        view[: len(data)] = data
        return len(data)


class MemberFile(SizedFile):
    """Presents a member as a file. Closing it closes `archive`."""

    def __init__(self, archive: BinaryIO, contents: MemberContents) -> None:
        super().__init__(contents.size)
        self._archive, self._contents = archive, contents

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        done = 0
        while done < len(view):
            count = self._contents.read_into(view[done:], self._archive, self._position + done)
            if not count:
                raise damaged("it ends too soon")
            done += count
        self._position += done
        return done

    def close(self) -> None:
        self._archive.close()
        super().close()

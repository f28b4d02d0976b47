"""Presents a member's bytes as a seekable file, however they are packed."""

import bisect
import io
import threading
import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, cast

from trainfeed.video.sources.archives import gzip_seek
from trainfeed.video.sources.archives.entries import SeekPoint, damaged, read_at
from trainfeed.video.sources.stored import SizedFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_KEPT_BYTES = 32 << 20  # of one member, inflated: a video is opened several times for one read
_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS = 1024  # each holds an inflater, of up to 100 kB
_INPUT_BYTES = 1 << 16  # an inflater keeps what it has not used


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


class _Blocks(MemberContents):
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


class Gzipped(_Blocks):
    """Reads a member of a tar.gz. `points` must begin with the last one at or before `offset`."""

    def __init__(self, offset: int, size: int, points: Sequence[SeekPoint]) -> None:
        super().__init__(offset, size, [point.start - offset for point in points])
        self._points = points

    def _inflate(self, archive: BinaryIO, block: int) -> bytes:
        return gzip_seek.inflate(archive, self._points[block], self._length(block))


class Deflated(_Blocks):
    """Reads a deflated zip member. It has no seek points, so the inflater's state is saved at each block reached."""

    def __init__(self, offset: int, size: int) -> None:
        super().__init__(offset, size, range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)))
        self._states = [(zlib.decompressobj(-zlib.MAX_WBITS), offset)]  # at each block that has been reached

    def _inflate(self, archive: BinaryIO, block: int) -> bytes:
        for earlier in range(len(self._states) - 1, block):
            self._keep(earlier, self._inflate_reached(archive, earlier))
        return self._inflate_reached(archive, block)

    def _inflate_reached(self, archive: BinaryIO, block: int) -> bytes:
        state, offset = self._states[block]
        inflater, missing, pieces = state.copy(), self._length(block), []
        while missing:
            packed = read_at(archive, offset, _INPUT_BYTES)
            try:
                pieces.append(inflater.decompress(packed, missing))
            except zlib.error as error:
                raise damaged(error) from None
            offset += len(packed) - len(inflater.unconsumed_tail)
            missing -= len(pieces[-1])
            if missing and (inflater.eof or not packed):
                raise damaged("it ends too soon")
        if block + 1 == len(self._states):
            self._states.append((inflater, offset))
        return b"".join(pieces)


class MemberFile(SizedFile):
    """Presents a member as a file. Closing it closes `archive`."""

    def __init__(self, archive: BinaryIO, contents: MemberContents) -> None:
        super().__init__(contents.size)
        self._archive, self._contents = archive, contents

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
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

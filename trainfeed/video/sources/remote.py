"""Reads one version of a file on a server, by ranges.

FFmpeg can fetch URLs itself, but most of its demuxers take a cut connection for the end of the video.
"""

import errno
import hashlib
import io
import math
import os
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console
from trainfeed.video.sources import urls
from trainfeed.video.sources.read_errors import LONGEST_WAIT_S, RetryAfterError, asked_wait, cause_of, fault_of
from trainfeed.video.sources.stored import BinaryFile, Identity, SizedFile, Stored

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

WHOLE_BYTES = 4 << 20  # a smaller file is read from end to end to index it, so one request fetches it
MIN_FETCH_BYTES = 64 << 10
_MAX_FETCH_BYTES = 16 << 20
_FETCHES_PER_FILE = 256  # a seek fetches 1/256 of the file, since at the same duration a larger file has larger frames
_KEPT_BYTES = 64 << 20
_MAX_KEPT_PIECES = 256
_not_before: dict[str, float] = {}  # by server: when the wait that it asked for ends. It holds for all its files


class Changed(ConnectionError):
    """Signals that the server now has another version of the file."""

    def __init__(self) -> None:
        super().__init__("it changed on the server while it was read")


@dataclass(frozen=True)
class Version:
    """Identifies one version of a file on a server."""

    size: int
    mark: str | None  # its ETag, or else when it was written
    is_reliable: bool = True  # whether the next change is sure to give another mark


class _Piece(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class Remote(Stored):
    """Reads a file on a server. Every read gives the version that the server had at the first request, or raises."""

    pauses_s: tuple[float, ...] = ()  # before each retry of a request

    def __init__(self, url: str, deadline: float = math.inf) -> None:
        """Name the file. No request starts after `deadline`, which is a time of `time.monotonic`."""
        self.url, self.deadline = url, deadline
        self.name = urls.bare(url)
        self._version: Version | None = None
        self._pieces: deque[_Piece] = deque()  # the latest, which the index and each decoder share
        self._lock = threading.Lock()

    @abstractmethod
    def _fetch_version(self) -> Version:
        """Ask the server which version it has."""

    @abstractmethod
    def _fetch(self, start: int, end: int) -> bytes:
        """Return bytes from `start` up to at most `end`. Raise Changed if the server no longer has `version`."""

    def renewed(self) -> "Remote":
        """Return a new reader of the same URL, for whichever version the server has now."""
        return type(self)(self.url, self.deadline)

    @property
    def version(self) -> Version:
        """Return the file's version. Only the first use asks the server."""
        if self._version is None:
            self._version = self._with_retries(self._fetch_version)
        return self._version

    def identity(self) -> Identity | None:
        version = self.version
        if not version.mark or not version.is_reliable:
            return None
        mark = int(hashlib.sha256(version.mark.encode()).hexdigest()[:32], 16)
        return urls.stable_name(self.url), version.size, mark, 0

    def open(self) -> BinaryFile:
        return io.BufferedReader(_RangeFile(self, self.version.size))

    def piece_at(self, position: int, streak: int) -> _Piece:
        """Return a piece that holds `position`. `streak` is how many bytes the caller has just read in order."""
        size = self.version.size
        if size <= WHOLE_BYTES:
            end = size
        else:
            end = position + min(max(size // _FETCHES_PER_FILE, streak // 2, MIN_FETCH_BYTES), _MAX_FETCH_BYTES)
        with self._lock:
            for piece in self._pieces:
                if piece.start <= position < piece.end:
                    return piece
                if piece.start > position:
                    end = min(end, piece.start)
        piece = _Piece(position, self._with_retries(lambda: self._fetch_nonempty(position, min(end, size))))
        with self._lock:
            self._pieces.append(piece)
            while len(self._pieces) > _MAX_KEPT_PIECES or sum(len(kept.data) for kept in self._pieces) > _KEPT_BYTES:
                self._pieces.popleft()
        return piece

    def _fetch_nonempty(self, start: int, end: int) -> bytes:
        data = self._fetch(start, end)
        if not data:
            raise ConnectionError("the connection was cut")
        return data

    def _require_same(self, version: Version) -> None:
        if (version.size, version.mark) != (self.version.size, self.version.mark):
            raise Changed

    def _seconds_left(self) -> float | None:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        return None if math.isinf(left) else left

    def _with_retries(self, request: Callable[[], T]) -> T:
        """Run `request`, and retry it after a transient error. That costs far less than reading the video again."""
        pauses = list(self.pauses_s)
        server = "/".join(self.name.split("/")[:3])
        while True:
            self._wait_until(_not_before.get(server, 0))
            try:
                self._seconds_left()
                return request()
            except (TrainfeedError, Changed):
                raise
            except Exception as error:
                failure, wait = _as_plain_error(error), asked_wait(error)
            if wait and fault_of(failure) == "passing":
                if _not_before.get(server, 0) < time.monotonic():  # otherwise another thread has reported it
                    console.say(f"{server} asks for no requests for {console.seconds(wait)}.", every_rank=True)
                _not_before[server] = time.monotonic() + min(wait, LONGEST_WAIT_S)
                if not pauses:
                    raise RetryAfterError(_not_before[server])
            if fault_of(failure) != "passing" or not pauses or time.monotonic() + pauses[0] >= self.deadline:
                raise failure  # out here, so that no traceback shows the library's error, which quotes the URL
            time.sleep(pauses.pop(0))

    def _wait_until(self, moment: float) -> None:
        """Sleep until `moment`. Raise if that takes most of the time left, so that a run can move its deadline."""
        wait = moment - time.monotonic()
        if wait <= 0:
            return
        if wait > (self.deadline - time.monotonic()) / 2:
            raise RetryAfterError(moment)
        time.sleep(wait)


def _as_plain_error(error: Exception) -> OSError:
    cause = urls.without_secrets(cause_of(error))
    fault = fault_of(error)
    if fault == "absent":
        return FileNotFoundError(errno.ENOENT, f"the server has no such file ({cause})")
    return ConnectionError(cause) if fault == "passing" else OSError(cause)


class _RangeFile(SizedFile):
    def __init__(self, remote: Remote, size: int) -> None:
        super().__init__(size)
        self._remote = remote
        self._piece = _Piece(0, b"")
        self._streak = 0  # bytes in the pieces that led up to this one without a jump, and in it

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer)
        if self._position >= self._size or not len(view):
            return 0
        if not self._piece.start <= self._position < self._piece.end:
            streak = self._streak if self._position == self._piece.end else 0
            self._piece = self._remote.piece_at(self._position, streak)
            self._streak = streak + self._piece.end - self._position
        offset = self._position - self._piece.start
        data = memoryview(self._piece.data)[offset : offset + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

"""Where a video's bytes come from, and how long reading them may take."""

import errno
import io
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

import av
from av.container import InputContainer

from trainfeed.errors import Fault, VideoError
from trainfeed.video.faults import fault_of

SourceLike = str | os.PathLike[str] | bytes | BinaryIO
Identity = tuple[str, int, int, int]  # path, size, and the times of the last write and change in nanoseconds
T = TypeVar("T")

_GRACE_S = 0.5  # lets the work notice its own deadline and clean up
_NETWORK_PROTOCOLS = "http,https,tcp,tls,httpproxy,crypto,ftp"


class Source:
    """A video that can be opened any number of times until its deadline."""

    def __init__(self, source: SourceLike, timeout: float | None, name: str | None = None) -> None:
        self.timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.data: str | bytes
        self.point_at(source)
        if isinstance(source, str | os.PathLike):
            self.name = name or os.fspath(source)
        else:
            self.name = name or str(getattr(source, "name", f"<{len(self.data)} bytes>"))

    def point_at(self, source: SourceLike) -> None:
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source).removeprefix("file://")
            self.data = path if _is_url(path) else os.path.abspath(path)
        elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
            self.data = _all_bytes(source)
        else:
            raise TypeError(f"source must be a path, a URL, bytes or a binary file, not {type(source).__name__}")

    @property
    def is_url(self) -> bool:
        return isinstance(self.data, str) and _is_url(self.data)

    def identity(self) -> Identity | None:
        """Changes whenever the file does; None when that cannot be told."""
        if isinstance(self.data, bytes) or not os.path.isfile(self.data):
            return None
        status = os.stat(self.data)
        return self.data, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @property
    def seconds_left(self) -> float | None:
        return None if self.timeout is None else max(self._deadline - time.monotonic(), 0.001)

    def handle(self) -> str | io.BytesIO:
        return io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data

    def open_file(self) -> BinaryIO:
        """The bytes of a source that is not a URL."""
        if isinstance(self.data, bytes):
            return io.BytesIO(self.data)
        if "\0" in self.data:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return _File(self.data)

    def open(self) -> tuple[InputContainer, BinaryIO | None]:
        """Return a container, and the file under it, which must be closed too."""
        self.check_deadline()
        # Given a file object and no protocol, FFmpeg cannot follow a playlist or a concat list to anything else.
        file = None if self.is_url else self.open_file()
        allowed = {"protocol_whitelist": _NETWORK_PROTOCOLS if file is None else "none"}
        try:
            # Not `options`: with any, PyAV before 17 crashes on formats that declare their streams late, such as FLV.
            target, wait = file or self.data, self.seconds_left
            return av.open(target, "r", container_options=allowed, timeout=wait, metadata_errors="ignore"), file
        except BaseException:
            if file is not None:
                file.close()
            raise

    def within_deadline(self, work: Callable[[], T], abandon: Callable[[], None]) -> T:
        """Wait for `work` from outside: neither a stalled file system nor a spinning decoder can be interrupted."""
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                with self._named_errors():
                    results.append(work())
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=run, name="trainfeed-read", daemon=True)
        thread.start()
        try:
            thread.join(None if self.seconds_left is None else min(self.seconds_left + _GRACE_S, threading.TIMEOUT_MAX))
        finally:
            finished = bool(results or errors)
            if not finished:
                abandon()
        if not finished:
            raise self.timed_out()
        if errors:
            raise errors.pop()
        return results.pop()

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise self.timed_out()

    def timed_out(self) -> VideoError:
        cause = f"it was not read within {self.timeout:g} s (raise video_timeout if it is just large)"
        return self.error(cause, "passing")

    def error(self, cause: str, fault: Fault = "file") -> VideoError:
        return VideoError(f"Cannot read video {self.name!r}: {cause}", self.name, fault=fault)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError, VideoError) as error:
            # A traceback would keep a decoder's threads alive, and a process forked then hangs.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, VideoError):
                raise
            if isinstance(error, av.error.ExitError):
                raise self.timed_out() from error
            raise self.error(error.strerror or str(error), fault_of(error)) from error


class _File(io.FileIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        # FFmpeg tries impossible seeks while probing and expects a status, where Python would raise.
        try:
            return super().seek(offset, whence)
        except OSError:
            return -1


def _is_url(text: str) -> bool:
    scheme, found, _ = text.partition("://")
    return bool(found) and scheme.isalnum()


def _all_bytes(source: bytes | BinaryIO) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if source.seekable():
        source.seek(0)
    return source.read()

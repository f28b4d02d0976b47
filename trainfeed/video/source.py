"""Where a video's bytes come from, and how long reading them may take."""

import io
import math
import os
import time
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av

from trainfeed.errors import VideoError

SourceLike = str | os.PathLike[str] | bytes | BinaryIO


class Source:
    """A video that can be opened any number of times until its deadline."""

    def __init__(self, source: SourceLike, timeout: float | None, name: str | None = None) -> None:
        self.timeout = timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.data: str | bytes
        if isinstance(source, str | os.PathLike):
            self.name = name or os.fspath(source)
            # An absolute path keeps FFmpeg from reading "take:1.mp4" as a protocol.
            self.data = os.fspath(source) if "://" in os.fspath(source) else os.path.abspath(source)
        elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
            self.data = _all_bytes(source)
            self.name = name or str(getattr(source, "name", f"<{len(self.data)} bytes>"))
        else:
            raise TypeError(f"source must be a path, a URL, bytes or a binary file, not {type(source).__name__}")

    @property
    def identity(self) -> Hashable | None:
        """Changes whenever the file does; None when that cannot be told."""
        if isinstance(self.data, bytes) or not os.path.isfile(self.data):
            return None
        status = os.stat(self.data)
        return self.data, status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def seconds_left(self) -> float | None:
        return None if self.timeout is None else max(self._deadline - time.monotonic(), 0.001)

    def handle(self) -> str | io.BytesIO:
        return io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data

    def open(self) -> "av.container.InputContainer":
        self.check_deadline()
        return av.open(self.handle(), "r", timeout=self.seconds_left, metadata_errors="ignore")

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise self.timed_out()

    def timed_out(self) -> VideoError:
        return self.error(f"it was not read within {self.timeout:g} s (raise video_timeout if it is just large)")

    def error(self, cause: str) -> VideoError:
        return VideoError(f"Cannot read video {self.name!r}: {cause}")

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Turn the failures of FFmpeg and the file system into a VideoError."""
        try:
            yield
        except (av.FFmpegError, OSError, VideoError) as error:
            # A traceback would keep a decoder's threads alive, and a process forked then hangs.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, VideoError):
                raise
            if isinstance(error, av.error.ExitError):
                raise self.timed_out() from error
            raise self.error(error.strerror or str(error)) from error


def _all_bytes(source: bytes | BinaryIO) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if source.seekable():
        source.seek(0)
    return source.read()

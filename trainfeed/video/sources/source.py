"""Provides `Source`, which opens a video's bytes, enforces the deadline and turns read errors into VideoError."""

import errno
import io
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import BinaryIO, TypeVar

import av
from av.container import InputContainer

from trainfeed.errors import Fault, VideoError
from trainfeed.video.sources import arrow_refs, places, urls
from trainfeed.video.sources.http import WebFile
from trainfeed.video.sources.read_errors import cause_of, fault_of, memory_is_ample
from trainfeed.video.sources.remote import Remote
from trainfeed.video.sources.stored import Identity, Stored, stamp_of
from trainfeed.video.sources.watched_file import WatchedFile

SourceLike = str | os.PathLike[str] | bytes | BinaryIO | Stored | Mapping[str, str | bytes | None]
T = TypeVar("T")

_GRACE_S = 0.5  # lets the work notice its own deadline and clean up
_NETWORK_PROTOCOLS = "http,https,tcp,tls,httpproxy,crypto,ftp"
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EAGAIN)


class Source:
    """Opens a video from a path, a URL or bytes, any number of times until its deadline."""

    def __init__(self, source: SourceLike, timeout: float | None, name: str | None = None) -> None:
        self.timeout = timeout
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._failure: Exception | None = None  # the first read or seek that failed
        self.data: str | bytes | Stored = b""  # an absolute path, a URL for FFmpeg, the video itself, or a `Stored`
        # True for playlists and for protocols such as FTP. We then see none of the reads that fail.
        self.fetched_by_ffmpeg = False
        own_name = _name_of(source)
        self.name = name or ("<file>" if own_name is None else own_name)
        with self._named_errors():
            self.point_at(source)
        if not name and own_name is None:
            data = source.get("bytes") if isinstance(source, Mapping) else self.data
            self.name = f"<{len(data) if isinstance(data, bytes) else 0} bytes>"

    def renewed(self) -> "Source":
        """Return a source with the same video, name and deadline, but with no failed read."""
        source = Source(b"", self.timeout, self.name)
        source.deadline = self.deadline
        source.point_at(self.data.renewed() if isinstance(self.data, Remote) else self.data)
        return source

    def extend(self, seconds: float) -> None:
        """Move the deadline later."""
        self.deadline += seconds
        if isinstance(self.data, Remote):
            self.data.deadline = self.deadline

    def point_at(self, source: SourceLike) -> None:
        """Read `source` from now on, under the same name and deadline."""
        self.fetched_by_ffmpeg = False
        if isinstance(source, Mapping):
            source = _from_record(source)
        if isinstance(source, str | os.PathLike):
            text = os.fspath(source).removeprefix("file://")
            if stored := places.stored_at(text, self.deadline):
                self.data = stored
            elif _is_url(text):
                self.data, self.fetched_by_ffmpeg = text, True
            else:
                # Not normalized: after a symbolic link, only the file system knows where `..` leads.
                self.data = text and (text if os.path.isabs(text) else os.path.join(os.getcwd(), text))
        elif isinstance(source, Stored):
            self.data = source
        elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
            self.data = _all_bytes(source)
        else:
            raise TypeError(f"source must be a path, a URL, bytes or a binary file, not {type(source).__name__}")

    @property
    def is_url(self) -> bool:
        """Return whether the video is a URL that FFmpeg fetches itself."""
        return isinstance(self.data, str) and _is_url(self.data)

    def identity(self) -> Identity | None:
        """Return a value that changes whenever the file does, or None if changes cannot be detected."""
        if isinstance(self.data, Stored):
            return self.data.identity()
        if isinstance(self.data, bytes) or self.is_url or not os.path.isfile(self.data):
            return None
        return _tidy_path(self.data), *stamp_of(os.stat(self.data))

    @property
    def seconds_left(self) -> float | None:
        """Return the seconds until the deadline (always above 0), or None if there is no limit."""
        return None if self.timeout is None else max(self.deadline - time.monotonic(), 0.001)

    def handle(self) -> str | io.BytesIO:
        """Return a path or a buffer for a library that opens the video itself."""
        assert not isinstance(self.data, Stored), "only PyAV reads through a file of ours"
        return io.BytesIO(self.data) if isinstance(self.data, bytes) else self.data

    def _open_file(self) -> WatchedFile:
        if isinstance(self.data, bytes):
            return WatchedFile(io.BytesIO(self.data), "<none>", self._record_failure)
        if isinstance(self.data, Stored):
            return WatchedFile(self.data.open(), self.data.name, self._record_failure)
        if "\0" in self.data:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return WatchedFile(io.FileIO(self.data), self.data, self._record_failure)

    def _record_failure(self, error: Exception) -> None:
        self._failure = self._failure or error

    @contextmanager
    def file(self) -> Iterator[WatchedFile]:
        """Open the video's bytes, unless FFmpeg fetches them. Leaving the context raises if a read failed."""
        with closing(self._open_file()) as file:
            yield file
        self.check()

    def open(self, trust_header: bool = False) -> tuple[InputContainer, WatchedFile | None]:
        """Return a container, and the file under it, which must be closed too.

        FFmpeg decodes a frame of each stream while it opens a file, which is most of the cost. With `trust_header` it
        does not do so for an MP4, whose header describes the streams.
        """
        self.check()
        if isinstance(self.data, WebFile) and self.data.is_playlist():
            self.data, self.fetched_by_ffmpeg = self.data.url, True
        if self.fetched_by_ffmpeg:
            return self._open_container(str(self.data), _NETWORK_PROTOCOLS), None
        file = self._open_file()
        try:
            decoders = {"codec_whitelist": "none"} if trust_header and _is_mp4(file) else {}
            # Given a file and no protocol, FFmpeg cannot follow a playlist or a concat list to anything else.
            return self._open_container(file, "none", **decoders), file
        except BaseException:
            file.close()
            raise

    def _open_container(self, target: WatchedFile | str, protocols: str, **limits: str) -> InputContainer:
        # Not `options`: with any, PyAV before 17 crashes on formats that declare their streams late, such as FLV.
        allowed = {"protocol_whitelist": protocols, **limits}
        try:
            return av.open(target, "r", container_options=allowed, timeout=self.seconds_left, metadata_errors="ignore")
        except MemoryError as error:
            if memory_is_ample():
                raise self.error("it is damaged: its header asks for more memory than any video needs") from error
            raise

    def within_deadline(self, work: Callable[[], T], abandon: Callable[[], None], clean_up: Callable[[], None]) -> T:
        """Run `work` in a thread and wait, since a stalled file system or a looping decoder cannot be interrupted.

        If the wait ends first, `abandon` is called at once, and `clean_up` whenever the work returns.
        """
        results: list[T] = []
        errors: list[BaseException] = []
        claim = threading.Lock()  # taken by whichever ends first, the work or the wait

        def run() -> None:
            try:
                with self._named_errors():
                    results.append(work())
            except BaseException as error:
                errors.append(error)
            if not claim.acquire(blocking=False):
                errors.clear()
                clean_up()

        thread = threading.Thread(target=run, name="trainfeed-read", daemon=True)
        thread.start()
        try:
            thread.join(None if self.seconds_left is None else min(self.seconds_left + _GRACE_S, threading.TIMEOUT_MAX))
        finally:
            gave_up = claim.acquire(blocking=False)
            if gave_up:
                abandon()
        if gave_up:
            raise self.timed_out()
        if errors:
            raise errors.pop()
        return results.pop()

    def check(self) -> None:
        """Raise if the time is up or a read has failed. Call this before trusting FFmpeg's output."""
        if time.monotonic() > self.deadline:
            raise self.timed_out()
        self._check_reads()

    def _check_reads(self) -> None:
        if self._failure is not None:
            if time.monotonic() > self.deadline:
                raise self.timed_out() from self._failure
            fault: Fault = "file" if getattr(self._failure, "errno", None) == errno.EBADMSG else "passing"  # damage
            raise self.error(f"reading it failed part way ({cause_of(self._failure)})", fault) from self._failure

    def timed_out(self) -> VideoError:
        """Return the error for a missed deadline."""
        cause = f"it was not read within {self.timeout:g} s (raise video_timeout if it is just large)"
        return self.error(cause, "passing")

    def error(self, cause: str, fault: Fault = "file") -> VideoError:
        """Return a VideoError that names this video and the cause."""
        return VideoError(f"Cannot read video {self.name!r}: {cause}", self.name, fault=fault)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _clear_tracebacks(error)
            _clear_tracebacks(self._failure)
            self._check_reads()  # after a failed read, any other error is only its consequence
            if not isinstance(error, av.FFmpegError | OSError | MemoryError):
                raise
            fault = self._fault_of(error)
            cause = None if self.fetched_by_ffmpeg else error  # FFmpeg's error quotes the URL, secrets and all
            if isinstance(error, av.error.ExitError) or (fault == "passing" and time.monotonic() > self.deadline):
                raise self.timed_out() from cause
            raise self.error(cause_of(error), fault) from cause
        self._check_reads()

    def _fault_of(self, error: Exception) -> Fault:
        # Demuxers answer EIO to a file that ends too soon. Where the reads are ours, we know that none failed.
        if isinstance(error, av.FFmpegError) and not self.fetched_by_ffmpeg and error.errno not in _OUT_OF_RESOURCES:
            return "file"
        return fault_of(error)


def _is_mp4(file: WatchedFile) -> bool:
    first_box = file.read_at(4, 4)
    file.seek(0)
    return first_box == b"ftyp"


def _clear_tracebacks(error: BaseException | None) -> None:
    """Clear the tracebacks' frames. They would keep a decoder's threads alive, and a process forked then hangs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _tidy_path(path: str) -> str:
    """Return an existing file's path without `.` and `..`. Symbolic links stay, unless that names another file."""
    tidy = os.path.abspath(path)
    if ".." not in path.split(os.sep) or (os.path.exists(tidy) and os.path.samefile(tidy, path)):
        return tidy
    return os.path.realpath(path)


def _is_url(text: str) -> bool:
    return urls.scheme_of(text) is not None


def _name_of(source: object) -> str | None:
    if isinstance(source, Mapping):
        path = source.get("path")
        return places.shown(path) if isinstance(path, str) and path else None
    if isinstance(source, str | os.PathLike):
        return places.shown(os.fspath(source))
    name = getattr(source, "name", None)
    return None if name is None else str(name)


def _from_record(record: Mapping[str, str | bytes | None]) -> str | Stored:
    """Return the source in a video record of `datasets`: its bytes if it has any, otherwise its path."""
    data, path = record.get("bytes"), record.get("path")
    if not {"bytes", "path"} & set(record) or isinstance(data, str) or not isinstance(path, str | None):
        raise TypeError('a mapping as source must be {"bytes": bytes or None, "path": text or None}')
    return arrow_refs.InMemory(_name_of(record) or "<none>", bytes(data or b"")) if data or not path else path


def _all_bytes(source: bytes | BinaryIO) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if source.seekable():
        source.seek(0)
    return source.read()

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
from trainfeed.video.sources import arrow_refs, fragments, places
from trainfeed.video.sources.object_stores import remote_at
from trainfeed.video.sources.read_errors import cause_of, fault_of, memory_is_ample
from trainfeed.video.sources.remote import Remote, WebFile
from trainfeed.video.sources.stored import BinaryFile, Identity, Stored, stamp_of

# The position is at fault, not the storage. FFmpeg tries such seeks while probing, and on damaged files.
_IMPOSSIBLE_SEEK = (errno.EINVAL, errno.EOVERFLOW, errno.ESPIPE)
SourceLike = str | os.PathLike[str] | bytes | BinaryIO | Stored | Mapping[str, str | bytes | None]
T = TypeVar("T")

_GRACE_S = 0.5  # lets the work notice its own deadline and clean up
_NETWORK_PROTOCOLS = "http,https,tcp,tls,httpproxy,crypto,ftp"
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EAGAIN)
Locate = Callable[[str], SourceLike]  # from the text in a row to what it names


class WatchedFile:
    """Wraps a file so that it never raises: a failure goes to `report`, and the file seems to end there.

    PyAV would keep an exception until some later call of that thread, and print each further one to stderr, while the
    demuxer carries on as if the file were damaged.
    """

    def __init__(self, file: BinaryFile, name: str, report: Callable[[Exception], None]) -> None:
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


class Source:
    """Opens a video from a path, a URL or bytes, any number of times until its deadline."""

    def __init__(self, source: SourceLike, timeout: float | None, name: str | None = None) -> None:
        self.timeout = timeout
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._failure: Exception | None = None  # the first read or seek that failed
        self.data: str | bytes | Stored = b""  # an absolute path, a URL for FFmpeg, the video itself, or a `Stored`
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
        if isinstance(source, Mapping):
            source = _from_record(source)
        if isinstance(source, str | os.PathLike):
            text = os.fspath(source).removeprefix("file://")
            if arrow_refs.is_reference(text):
                self.data = arrow_refs.resolved(text)
            elif remote := remote_at(text, self.deadline):
                self.data = remote
            elif places.scheme_of(text):
                self.data = text
            else:
                # Not normalized: after a symbolic link, only the file system knows where `..` leads.
                self.data = text and (text if os.path.isabs(text) else os.path.join(os.getcwd(), text))
        elif isinstance(source, Stored):
            self.data = source
        elif isinstance(source, bytes | bytearray | memoryview):
            self.data = bytes(source)
        elif hasattr(source, "read"):
            if source.seekable():
                source.seek(0)
            self.data = source.read()
        else:
            raise TypeError(f"source must be a path, a URL, bytes or a binary file, not {type(source).__name__}")

    @property
    def fetched_by_ffmpeg(self) -> bool:
        """Return whether FFmpeg fetches the video, as for playlists and FTP. We then see none of the failed reads."""
        return isinstance(self.data, str) and places.scheme_of(self.data) is not None

    def identity(self) -> Identity | None:
        """Return a value that changes whenever the file does, or None if changes cannot be detected."""
        if isinstance(self.data, Stored):
            return self.data.identity()
        if isinstance(self.data, bytes) or self.fetched_by_ffmpeg or not os.path.isfile(self.data):
            return None
        return _tidy_path(self.data), *stamp_of(os.stat(self.data))

    @property
    def seconds_left(self) -> float | None:
        """Return the seconds until the deadline (always above 0), or None if there is no limit."""
        return None if self.timeout is None else max(self.deadline - time.monotonic(), 0.001)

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

    @contextmanager
    def open(self, trust_header: bool = False) -> Iterator[InputContainer]:
        """Open the video as a container of PyAV.

        FFmpeg decodes a frame of each stream while it opens a file, which is most of the cost. With `trust_header` it
        does not do so for an MP4, whose header describes the streams.
        """
        self.check()
        if isinstance(self.data, WebFile) and self.data.is_playlist():
            self.data = self.data.url
        if self.fetched_by_ffmpeg:
            with self._open_container(str(self.data), _NETWORK_PROTOCOLS) as container:
                yield container
            return
        with closing(self._open_file()) as file:
            decoders = {"codec_whitelist": "none"} if trust_header and _is_mp4(file) else {}
            # Given a file and no protocol, FFmpeg cannot follow a playlist or a concat list to anything else.
            with self._open_container(file, "none", **decoders) as container:
                yield container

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
        return VideoError.unreadable(self.name, cause, fault)

    @contextmanager
    def as_bad_request(self) -> Iterator[None]:
        """Raise a ValueError, such as that of a malformed fragment, as a VideoError that names this video."""
        try:
            yield
        except ValueError as error:
            raise self.error(str(error)) from None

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


def point_at_file(source: Source, given: object, locate: Locate | None = None) -> str:
    """Point `source` at the file or folder that `given` names, and return the fragment's text, which may be empty.

    If a file exists under the whole name, including the `#`, that file is used, except on the Hub.
    """
    if isinstance(given, Mapping):  # a video record of `datasets`
        if given.get("bytes"):
            return fragments.split(given.get("path") or "")[1]
        given = given.get("path")
    if not isinstance(given, str | os.PathLike):
        return ""
    name = os.fspath(given)
    if locate is not None and places.is_url_or_reference(name):
        locate = str.strip  # it is neither under a media folder nor in an archive
    base, fragment = fragments.split(name)
    if fragment and name.startswith("hf://") and _is_there(source, base, locate):
        return fragment  # asking for the whole name first would double the requests, and the Hub limits those
    if fragment and not fragments.is_web(name) and len(name) <= places.MAX_PATH and _is_there(source, name, locate):
        return ""
    if not base.strip():  # joined to a root, it would name the root
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if fragment or locate is not None:
        source.point_at(locate(base) if locate else base)
    return fragment


def _is_there(source: Source, name: str, locate: Locate | None) -> bool:
    try:
        source.point_at(locate(name) if locate else name)
        if isinstance(source.data, Stored):
            return source.data.is_folder() or source.data.identity() is not None
    except OSError as error:
        if fault_of(error) == "passing":
            raise
        return False  # also if access is denied, which is how some stores answer for a name that they lack
    return isinstance(source.data, str) and not source.fetched_by_ffmpeg and os.path.exists(source.data)

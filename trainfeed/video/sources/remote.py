"""Reads one version of a file on a server: by ranges if the server supports them, otherwise from one download.

FFmpeg can fetch URLs itself, but most of its demuxers take a cut connection for the end of the video.
"""

import errno
import functools
import hashlib
import io
import math
import os
import re
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import requests
from requests.adapters import HTTPAdapter

from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console
from trainfeed.video.sources import places
from trainfeed.video.sources.read_errors import LONGEST_WAIT_S, RetryAfterError, asked_wait, cause_of, fault_of
from trainfeed.video.sources.stored import BinaryFile, Identity, SizedFile, Stored

T = TypeVar("T")

WHOLE_BYTES = 4 << 20  # a smaller file is read from end to end to index it, so one request fetches it
MIN_FETCH_BYTES = 64 << 10
_MAX_FETCH_BYTES = 16 << 20
_FETCHES_PER_FILE = 256  # a seek fetches 1/256 of the file, since at the same duration a larger file has larger frames
_KEPT_BYTES = 64 << 20
_MAX_KEPT_PIECES = 256
_not_before: dict[str, float] = {}  # by server: when the wait that it asked for ends. It holds for all its files
MAX_DOWNLOAD_BYTES = 2 << 30
_BLOCK_BYTES = 64 << 10
_HEAD_BYTES = 1024
_CONNECTIONS = 64  # to one host; each decoder thread needs one
Address = tuple[str, dict[str, str]]  # a URL, and the headers that it needs
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Changed(ConnectionError):
    """Signals that the server now has another version of the file."""

    def __init__(self) -> None:
        super().__init__("it changed on the server while it was read")


@dataclass(frozen=True)
class Version:
    """Identifies one version of a file on a server."""

    size: int
    tag: str | None  # its ETag, or else when it was written
    is_reliable: bool = True  # whether the next change is sure to give another tag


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
        self.name = places.bare(url)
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
        if not version.tag or not version.is_reliable:
            return None
        tag = int(hashlib.sha256(version.tag.encode()).hexdigest()[:32], 16)
        return places.stable_name(self.url), version.size, tag, 0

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
        if (version.size, version.tag) != (self.version.size, self.version.tag):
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
    cause = places.without_secrets(cause_of(error))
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

    def readinto(self, buffer: Any, /) -> int:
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


@functools.cache
def _session(process: int) -> requests.Session:
    """Return this process's session, which keeps connections open. A forked process must not use its parent's."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session


class WebFile(Remote):
    """Reads a file at an http:// or https:// URL."""

    pauses_s = (0.0, 0.1)

    def __init__(self, url: str, deadline: float = math.inf) -> None:
        super().__init__(url, deadline)
        self._gives_ranges = True
        self._head = b""
        self._download: bytes | None = None
        self._location: Address | None = None  # where the last request ended up

    def is_playlist(self) -> bool:
        """Return whether this is an HLS playlist or a DASH manifest, which list other URLs."""
        head = self._head if self.version.size else b""
        return head.startswith(b"#EXTM3U") or (head.lstrip().startswith(b"<") and b"<MPD" in head)

    def identity(self) -> Identity | None:
        return None if self.is_playlist() else super().identity()

    def open(self) -> BinaryFile:
        if self.version.size and self._gives_ranges:
            return super().open()
        if self._download is None:
            self._download = self._with_retries(self._download_again)
        return io.BytesIO(self._download)

    def _fetch_version(self) -> Version:
        # Not HEAD: a signature holds for one method.
        with self._get({"Range": f"bytes=0-{_HEAD_BYTES - 1}"}) as response:
            if span := _span(response):
                self._head = self._body(response, min(span[1], _HEAD_BYTES))
                return _version(response, span[2])
            if response.status_code == 200:
                return self._version_without_ranges(response)
        with self._get({}) as response:  # that was a range of an empty file, or of one of unknown size
            return self._version_without_ranges(response)

    def _version_without_ranges(self, response: requests.Response) -> Version:
        self._gives_ranges = False
        version = _version(response, _stated_size(response))
        if version.size and version.tag and version.is_reliable:  # the frame cache may spare the download
            self._head = self._body(response, min(version.size, _HEAD_BYTES))
            return version
        self._download = self._whole_body(response)
        self._head = self._download[:_HEAD_BYTES]
        return _version(response, len(self._download))

    def _download_again(self) -> bytes:
        with self._get({}) as response:
            self._require_same(_version(response, _stated_size(response)))
            return self._whole_body(response)

    def _fetch(self, start: int, end: int) -> bytes:
        with self._get({"Range": f"bytes={start}-{end - 1}"}) as response:
            span = _span(response)
            if span is None or span[0] != start:
                raise Changed
            self._require_same(_version(response, span[2]))
            return self._body(response, min(span[1], end) - start)

    def _address(self) -> Address:
        """Return the address for the first request."""
        return self.url, {}

    def _get(self, headers: dict[str, str]) -> requests.Response:
        """Send a GET. A redirect is followed once for all ranges, since servers often limit their redirects."""
        if self._location is not None:
            try:
                return self._request("GET", self._location, headers)
            except requests.HTTPError as error:
                if fault_of(error) == "passing" or self._location[0] == self.url:
                    raise  # otherwise its signature may have expired
        response = self._request("GET", self._address(), headers)
        self._location = address_of(response.request)
        return response

    def _request(self, method: str, address: Address, headers: dict[str, str]) -> requests.Response:
        """Send one request, and raise for an error status. A HEAD does not follow redirects."""
        url, own = address
        headers = {**own, **headers, "Accept-Encoding": "identity"}
        response = _session(os.getpid()).request(
            method, url, headers=headers, stream=True, timeout=self._seconds_left(), allow_redirects=method != "HEAD"
        )
        if not response.ok and not (response.status_code == 416 and "Range" in headers):
            response.close()
            raise requests.HTTPError(f"HTTP {response.status_code} {response.reason}", response=response)
        return response

    def _body(self, response: requests.Response, size: int) -> bytes:
        body = io.BytesIO()
        while body.tell() < size:
            self._seconds_left()
            if not body.write(response.raw.read(min(size - body.tell(), _BLOCK_BYTES))):
                raise ConnectionError("the connection was cut")
        return body.getvalue()

    def _whole_body(self, response: requests.Response) -> bytes:
        promised = _stated_size(response)
        _check_size(promised)
        body = io.BytesIO()
        for block in response.iter_content(_BLOCK_BYTES):
            self._seconds_left()
            _check_size(body.tell() + len(block))
            body.write(block)
        if body.tell() < promised:  # urllib3 1 does not check
            raise ConnectionError("the connection was cut")
        return body.getvalue()


def address_of(request: requests.PreparedRequest) -> Address:
    """Return a request's URL and headers. After a redirect to another host, `requests` has removed the credentials."""
    kept = ("authorization", "user-agent")
    return str(request.url), {name: str(value) for name, value in request.headers.items() if name.lower() in kept}


def _version(response: requests.Response, size: int) -> Version:
    headers = response.headers
    if tag := headers.get("ETag"):
        return Version(size, tag)
    # Times are in whole seconds, so a file that was written in this very second can change unseen.
    written = headers.get("Last-Modified")
    return Version(size, written, is_reliable=written != headers.get("Date"))


def _stated_size(response: requests.Response) -> int:
    """Return the file size that the server states, or 0 if it does not."""
    stated = response.headers.get("Content-Length", "")
    return int(stated) if stated.isdecimal() and "Content-Encoding" not in response.headers else 0


def _check_size(size: int) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise OSError(
            errno.EFBIG,
            f"its server does not answer Range requests, and it is over the limit of {MAX_DOWNLOAD_BYTES / 2**30:g} "
            "GiB for a download (copy it to a disk, or use another server)",
        )


def _span(response: requests.Response) -> tuple[int, int, int] | None:
    """Return a partial response's start, its exclusive end and the whole file's size, or None for other responses."""
    found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if response.status_code != 206 or found is None:
        return None
    return int(found[1]), int(found[2]) + 1, int(found[3])

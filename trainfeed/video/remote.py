"""A video on an HTTP server, as a file.

FFmpeg can fetch URLs itself, but most of its demuxers take a cut connection for the end of the video.
"""

import errno
import io
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import requests

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_DOWNLOAD_BYTES = 2 << 30
_BLOCK_BYTES = 32 << 10
_MAX_SKIP_BYTES = 256 << 10  # reading past this much is cheaper than a new connection
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Remote:
    """Opens a URL any number of times: by ranges if the server gives them, or else from one download."""

    def __init__(self, url: str, seconds_left: Callable[[], float | None]) -> None:
        """`seconds_left` is asked before each wait, and raises once there are none."""
        self._url = url
        self._seconds_left = seconds_left
        self._download: bytes | None = None
        self._version: tuple[int, str | None] | None = None  # the size and ETag that the server first gave

    def open(self) -> io.BufferedIOBase:
        if self._download is not None:
            return io.BytesIO(self._download)
        if self._version is not None:
            return io.BufferedReader(_RangeFile(self, self._version[0]), _BLOCK_BYTES)
        response = self._get({"Range": "bytes=0-"})
        if span := _span(response):
            self._version = span[2], response.headers.get("ETag")
            return io.BufferedReader(_RangeFile(self, span[2], response), _BLOCK_BYTES)
        if response.status_code != 200:  # a range of an empty file, or of one of unknown size
            response.close()
            response = self._get({})
        with response:
            self._download = self._read_whole(response)
        return io.BytesIO(self._download)

    def request_from(self, position: int) -> requests.Response:
        return self._get({"Range": f"bytes={position}-"})

    def end_of(self, response: requests.Response, position: int) -> int:
        """Where the response's bytes end in the file. Raises unless they start at `position` of the same file."""
        span = _span(response)
        if span is None or span[0] != position or (span[2], response.headers.get("ETag")) != self._version:
            raise ConnectionError("the server's answers changed while it was read")
        return span[1]

    def _get(self, headers: dict[str, str]) -> requests.Response:
        headers = {**headers, "Accept-Encoding": "identity"}
        response = requests.get(self._url, headers=headers, stream=True, timeout=self._seconds_left())
        if not response.ok and not (response.status_code == 416 and "Range" in headers):
            response.close()
            response.raise_for_status()
        return response

    def _read_whole(self, response: requests.Response) -> bytes:
        stated = response.headers.get("Content-Length", "")
        promised = int(stated) if stated.isdecimal() else 0
        _check_size(promised)
        body = io.BytesIO()
        for block in response.iter_content(_BLOCK_BYTES):
            self._seconds_left()
            _check_size(body.tell() + len(block))
            body.write(block)
        if body.tell() < promised and "Content-Encoding" not in response.headers:  # urllib3 1 does not check
            raise ConnectionError("the connection was cut")
        return body.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_DOWNLOAD_BYTES:
        raise OSError(
            errno.EFBIG,
            f"its server does not answer Range requests, and it is over the limit of {MAX_DOWNLOAD_BYTES / 2**30:g} "
            "GiB for a download (copy it to a disk, or use another server)",
        )


def _span(response: requests.Response) -> tuple[int, int, int] | None:
    """A partial response's start, its exclusive end and the whole file's size."""
    found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if response.status_code != 206 or found is None:
        return None
    return int(found[1]), int(found[2]) + 1, int(found[3])


class _RangeFile(io.RawIOBase):
    """Keeps one response open, and asks for another when a read is elsewhere."""

    def __init__(self, remote: Remote, size: int, response: requests.Response | None = None) -> None:
        self._remote = remote
        self._size = size
        self._position = 0
        self._response = response
        self._next = 0  # the position of the response's next byte
        self._end = 0 if response is None else remote.end_of(response, 0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer)
        if self._position >= self._size or not len(view):
            return 0
        if self._response is None or not self._next <= self._position < min(self._next + _MAX_SKIP_BYTES, self._end):
            self._hang_up()
            self._response = self._remote.request_from(self._position)
            self._next, self._end = self._position, self._remote.end_of(self._response, self._position)
        skipped = self._position - self._next
        data = self._response.raw.read(skipped + min(len(view), self._end - self._position))[skipped:]
        if not data:
            raise ConnectionError("the connection was cut")
        view[: len(data)] = data
        self._position = self._next = self._position + len(data)
        return len(data)

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def close(self) -> None:
        self._hang_up()
        super().close()

"""Reads a video from an HTTP server: by ranges if the server supports them, otherwise from one download."""

import errno
import functools
import io
import math
import os
import re

import requests
from requests.adapters import HTTPAdapter

from trainfeed.video.sources.read_errors import fault_of
from trainfeed.video.sources.remote import Changed, Remote, Version
from trainfeed.video.sources.stored import BinaryFile, Identity

MAX_DOWNLOAD_BYTES = 2 << 30
_BLOCK_BYTES = 64 << 10
_HEAD_BYTES = 1024
_CONNECTIONS = 64  # to one host; each decoder thread needs one
Address = tuple[str, dict[str, str]]  # a URL, and the headers that it needs
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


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
        if version.size and version.mark and version.is_reliable:  # the frame cache may spare the download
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

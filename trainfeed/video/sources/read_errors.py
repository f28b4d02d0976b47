"""Classifies read errors as missing file, bad file or transient, so that callers know whether a retry can help."""

import contextlib
import email.utils
import errno
import http.client
import mmap
import re
import socket
import ssl
import time
import urllib.error
from collections.abc import Iterator

import av
from PIL import UnidentifiedImageError

from trainfeed.errors import Fault, VideoError

LONGEST_WAIT_S = 600  # the most that a server can ask for. The Hub counts requests for 5 minutes
_AMPLE_BYTES = 512 << 20  # more than any valid header or packet needs
_USED_UP = re.compile(r"\b(?:r|remaining)=0\s*[;,]\s*(?:t|reset)=(\d+)")  # as in RateLimit: "resolvers";r=0;t=55
_ABSENT_CODES = frozenset({errno.ENOENT, errno.ENOTDIR})
_TRANSIENT_NAMES = (
    *("EIO", "EREMOTEIO", "ESTALE", "ENXIO", "ENODEV", "EBUSY", "ENOLCK"),  # the storage
    *("ETIMEDOUT", "ENOTCONN", "ESHUTDOWN", "EPIPE", "ECOMM", "ENOLINK"),  # a connection, also of a mount
    *("ECONNREFUSED", "ECONNRESET", "ECONNABORTED", "EADDRNOTAVAIL"),
    *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH", "ENETRESET"),
    *("EAGAIN", "EINTR", "EMFILE", "ENFILE", "ENOMEM", "ENOBUFS", "ENOSPC", "EDQUOT"),  # this machine's resources
)
_TRANSIENT_CODES = frozenset(getattr(errno, name) for name in _TRANSIENT_NAMES if hasattr(errno, name))
_TRANSIENT_TYPES = (
    TimeoutError,
    ConnectionError,
    MemoryError,
    socket.gaierror,
    ssl.SSLEOFError,
    http.client.IncompleteRead,
    av.error.ExitError,  # PyAV's timeout
    av.error.HTTPServerError,
)
# By name, since these libraries need not be installed.
_TRANSIENT_TYPE_NAMES = (
    *("ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"),  # requests
    *("ProtocolError", "TimeoutError", "TransportError"),  # urllib3, httpx and google-auth
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    "HTTPTooManyRequestsError",  # PyAV from version 15
)


def fault_of(error: BaseException) -> Fault:
    """Classify an error from reading a file or a URL.

    Args:
        error: An error of the operating system, PyAV, `urllib`, `requests` or a store's client, a `VideoError`, or
            any error that was raised `from` one of them. The outermost that is understood decides.

    Returns:
        "absent" if there is no such file (ENOENT, ENOTDIR, HTTP 404 and 410). "passing" for a transient error,
        where the same read may work later (a timeout, an I/O error, a lack of memory or file descriptors, a refused or
        cut connection, HTTP 5xx, 408 and 429). Otherwise "file".
    """
    for link in _chain(error):
        fault = _own_fault(link)
        if fault is not None:
            return fault
    return "file"


def cause_of(error: BaseException) -> str:
    """Return an error's text for a message. For an error of the system, that leaves out the number and the path."""
    if isinstance(error, UnidentifiedImageError):  # its text holds an address in memory
        return "it is not an image in any known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class RetryAfterError(ConnectionError):
    """Signals that a server wants no request before `until`, which is a time of `time.monotonic`."""

    def __init__(self, until: float) -> None:
        super().__init__(f"its server asks for a wait of {max(until - time.monotonic(), 0):.0f} s")
        self.until = until


def asked_wait(error: BaseException) -> float:
    """Return the seconds for which the server behind an error wants no request, or 0 if it does not say."""
    for link in _chain(error):
        if isinstance(link, RetryAfterError):
            return max(link.until - time.monotonic(), 0)
        if status := _http_status(link):
            headers = getattr(getattr(link, "response", link), "headers", None) or {}
            after = headers.get("Retry-After", "").strip()
            if after.isdecimal():
                return float(after)
            with contextlib.suppress(ValueError, OverflowError):  # a date, by the server's own clock
                now = _timestamp(headers["Date"]) if "Date" in headers else time.time()
                return max(_timestamp(after) - now, 0)
            # Any response may have this header. It gives each quota's remaining requests and seconds until its reset.
            resets = _USED_UP.findall(headers.get("RateLimit", "")) if status == 429 else []
            return max(map(float, resets), default=0)
    return 0


def _timestamp(date: str) -> float:
    return email.utils.parsedate_to_datetime(date).timestamp()


def memory_is_ample() -> bool:
    """Return whether memory is available. FFmpeg's demuxers also report a lack of it for an absurd size in a file."""
    try:
        mmap.mmap(-1, _AMPLE_BYTES, flags=mmap.MAP_PRIVATE).close()  # never touched, so it costs nothing
    except OSError:
        return False
    return True


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        if isinstance(link, urllib.error.URLError) and isinstance(link.reason, BaseException):
            link = link.reason
        else:
            link = link.__cause__


def _own_fault(error: BaseException) -> Fault | None:
    if isinstance(error, VideoError):
        return error.fault
    status = _http_status(error)
    if status is not None:
        if status in (404, 410):
            return "absent"
        return "passing" if status >= 500 or status in (408, 429) else "file"
    code = getattr(error, "errno", None)
    if code in _ABSENT_CODES or isinstance(error, FileNotFoundError | NotADirectoryError | av.error.HTTPNotFoundError):
        return "absent"
    if code in _TRANSIENT_CODES or isinstance(error, _TRANSIENT_TYPES):
        return "passing"
    if any(kind.__name__ in _TRANSIENT_TYPE_NAMES for kind in type(error).__mro__):
        return "passing"
    return None


def _http_status(error: BaseException) -> int | None:
    if isinstance(error, urllib.error.HTTPError):
        return error.code
    status = getattr(getattr(error, "response", None), "status_code", None)
    if type(error).__name__ == "HttpError":  # gcsfs
        status = getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None

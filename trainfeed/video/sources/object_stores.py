"""Reads videos in object stores through fsspec, with the credentials that fsspec finds."""

import errno
import functools
import importlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainfeed.errors import SettingsError
from trainfeed.video.sources import places
from trainfeed.video.sources.remote import Address, Changed, Remote, Version, WebFile, address_of
from trainfeed.video.sources.stored import BinaryFile, Stored

_SETTLED_S = 2


class _Client(NamedTuple):
    package: str
    filesystem: str
    extra: str  # trainfeed's extra that installs the package


_S3, _GCS = _Client("s3fs", "S3FileSystem", "s3"), _Client("gcsfs", "GCSFileSystem", "gs")
_CLIENTS = {
    "s3": _S3,
    "s3a": _S3,
    "gs": _GCS,
    "gcs": _GCS,
    "oss": _Client("ossfs", "AioOSSFileSystem", "oss"),  # the other one lists a whole folder to find a file
    "hf": _Client("huggingface_hub", "HfFileSystem", "hf"),
}


def remote_at(text: str, deadline: float = math.inf) -> Remote | None:
    """Return the file at an HTTP or object store URL, or None for any other text. No request is sent yet."""
    scheme = places.scheme_of(text)
    if scheme in ("http", "https"):
        return WebFile(text, deadline)
    if scheme not in _CLIENTS:
        return None
    return (HubFile if scheme == "hf" else StoreObject)(text, deadline)


@functools.cache
def _filesystem(scheme: str, process: int) -> Any:
    """Return this process's client. fsspec would make one for each thread, and each read has its own thread."""
    client = _CLIENTS[scheme]
    try:
        kind = getattr(importlib.import_module(client.package), client.filesystem)
        from fsspec import asyn
    except (ImportError, AttributeError) as error:
        raise SettingsError(
            f"Reading {scheme}:// needs {client.package}, which cannot be loaded ({error}). "
            f'Run: pip install "trainfeed[{client.extra}]"'
        ) from error
    if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():  # it stayed behind at a fork
        asyn.reset_lock()
    # A remembered listing would hide a change.
    return kind(skip_instance_cache=True, use_listings_cache=False)


def _client_for(url: str) -> tuple[Any, str]:
    """Return the client for a URL, and the path in the form that the client takes."""
    if places.has_user(url):
        raise OSError("credentials cannot go in its URL (give them as the store's own tools expect them)")
    scheme, _, path = url.partition("://")
    return _filesystem(scheme.lower(), os.getpid()), path


class StoreObject(Remote):
    """Reads an object or a folder in a store. It sets no retry pauses, since the stores' clients retry themselves."""

    def __init__(self, url: str, deadline: float = math.inf, listed: Version | None = None) -> None:
        """Name the object. `listed` is its version from a listing of its folder, which saves a request."""
        super().__init__(url, deadline)
        self.name = self.name if places.has_user(url) or "?" in url else url  # a key may hold a #
        self._version = listed
        self._file: Any = None  # fsspec's, once it is opened

    def is_folder(self) -> bool:
        return self.version.size < 0

    def files(self) -> Sequence[Stored]:
        def listed() -> list[Stored]:
            store, path = _client_for(self.url)
            return [
                StoreObject(f"{self.url.rstrip('/')}/{os.path.basename(info['name'])}", self.deadline, _version(info))
                for info in store.ls(path, detail=True)
                if info["type"] == "file"
            ]

        return self._with_retries(listed)

    def open(self) -> BinaryFile:
        if self.is_folder():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        return super().open()

    def _opened(self) -> Any:
        if self._file is None:
            if "?versionId=" in self.url:  # s3fs would give the latest version without a warning
                raise OSError("a versionId cannot go in its URL (use a presigned https:// URL of that version)")
            store, path = _client_for(self.url)
            self._file = store.open(path, "rb", cache_type="none")
        return self._file

    def _fetch_version(self) -> Version:
        return _version(self._opened().details)

    def _fetch(self, start: int, end: int) -> bytes:
        file = self._opened()
        self._require_same(_version(file.details))
        try:
            # Not `seek` and `read`, since decoders fetch side by side. ossfs gives a byte too many.
            data: bytes = file.cache.fetcher(start, end)[: end - start]
        except OSError as error:
            if type(error).__name__ == "FileExpired":
                raise Changed from None
            raise
        if not getattr(file, "req_kw", {}).get("IfMatch"):  # with that, s3fs has the server refuse another version
            self._require_same(_version(file.fs.info(file.path)))
        return data


def _version(info: Mapping[str, object]) -> Version:
    """Return the version in fsspec's details of a file. A folder has the size -1."""
    if info["type"] == "directory":
        return Version(-1, None)
    size, tag, written = int(str(info["size"])), info.get("ETag") or info.get("etag"), info.get("LastModified")
    if tag:
        return Version(size, str(tag))
    # OSS counts whole seconds, so a file that was just written can change unseen.
    is_recent = isinstance(written, int) and abs(time.time() - written) < _SETTLED_S
    return Version(size, str(written) if written else None, is_reliable=not is_recent)


class HubFile(WebFile):
    """Reads a Hub file over HTTP, at the address that fsspec finds. An API call per file would hit the rate limit."""

    def _address(self) -> Address:
        """Ask the Hub where the file is. The request has no range, so that the answer holds for every range."""
        hub, path = _client_for(self.url)
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        file = hub.resolve_path(path)
        place = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": hub.endpoint}
        address = hf_hub_url(file.repo_id, file.path_in_repo, **place), build_hf_headers(token=hub.token)
        with self._request("HEAD", address, {}) as response:
            return address_of(response.next or response.request)

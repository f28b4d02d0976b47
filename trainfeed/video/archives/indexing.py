"""Indexes the archives that have no index yet. Processes that start together share the work."""

import errno
import io
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from filelock import FileLock, Timeout
from humanize import naturalsize

from trainfeed.runtime import console, machine
from trainfeed.runtime.world import World
from trainfeed.video.archives import tars, zips
from trainfeed.video.archives.entries import Listing
from trainfeed.video.archives.index_files import Archive, Catalog, cache_folder, stamp_of, write_index

_GZIP_MARK = b"\x1f\x8b"
_MAX_THREADS = 8
_TELL_EVERY_S = 15
_POLL_S = 0.1


class _Interrupted(OSError):
    """Another archive failed, or the user pressed Ctrl-C."""


class _WatchedArchive(io.FileIO):
    """Tells how far it has been read, and lets another thread end the reading."""

    def __init__(self, path: str, stop: threading.Event) -> None:
        super().__init__(path)
        self.reached = 0
        self._stop = stop

    def read(self, size: int | None = -1, /) -> bytes:
        if self._stop.is_set():
            raise _Interrupted
        data = super().read(size)
        self.reached = max(self.reached, self.tell())
        return data


def ensure(catalog: Catalog) -> None:
    """Return once the catalog and the index of each of its archives are on disk."""
    missing = [archive for archive in catalog.archives if not archive.index.exists()]
    if not missing and catalog.path.exists():
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    if missing:
        _Indexing(missing).run()
    with FileLock(catalog.path.with_suffix(".lock")):
        if not catalog.path.exists():
            catalog.write()


class _Indexing:
    def __init__(self, archives: Sequence[Archive]) -> None:
        self._archives = archives
        self._total = naturalsize(sum(archive.stamp[0] for archive in archives))
        self._files: dict[Archive, _WatchedArchive] = {}
        self._stop = threading.Event()

    def run(self) -> None:
        started, what = time.monotonic(), console.count(len(self._archives), "archive")
        console.say(f"Indexing {what}, {self._total} in all. Later runs find the result in {str(cache_folder())!r}.")
        threads = min(machine.cores_per_rank(World.of_launcher().local_size), _MAX_THREADS, len(self._archives))
        with ThreadPoolExecutor(threads) as pool:
            try:
                working = {pool.submit(self._work) for _ in range(threads)}
                while working:
                    done, working = wait(working, _TELL_EVERY_S, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if working:
                        self._tell()
            finally:
                self._stop.set()
        console.say(f"Indexed {what} in {console.seconds(time.monotonic() - started)}.")

    def _work(self) -> None:
        """Takes whichever archive is free. One whose process dies is free again."""
        left = list(self._archives)
        while (left := [archive for archive in left if not self._try(archive)]) and not self._stop.wait(_POLL_S):
            pass

    def _try(self, archive: Archive) -> bool:
        if archive.index.exists():
            return True
        try:
            with FileLock(archive.index.with_suffix(".lock"), timeout=0):
                if not archive.index.exists():
                    write_index(archive, self._list(archive))
        except Timeout:
            return False
        return True

    def _list(self, archive: Archive) -> Listing:
        with _WatchedArchive(archive.path, self._stop) as file:
            self._files[archive] = file
            try:
                listing = _listing_of(file, archive.stamp[0])
            except OSError as error:
                raise OSError(error.errno, error.strerror or str(error), archive.path) from error
        if stamp_of(os.stat(archive.path)) != archive.stamp:
            raise OSError(errno.ESTALE, "it changed meanwhile; wait until its download has ended", archive.path)
        return listing

    def _tell(self) -> None:
        done = {archive for archive in self._archives if archive.index.exists()}
        read = sum(archive.stamp[0] for archive in done)
        read += sum(file.reached for archive, file in list(self._files.items()) if archive not in done)
        console.say(f"Indexed {len(done):,} of {len(self._archives):,} archives, {naturalsize(read)} of {self._total}.")


def _listing_of(file: io.FileIO, size: int) -> Listing:
    """By its first bytes, not its name: some .tar.gz files are not compressed."""
    start = file.read(len(zips.MARK))
    file.seek(0)
    if start == zips.MARK:
        return zips.list_zip(file)
    if start.startswith(_GZIP_MARK):
        return tars.list_gzipped(file, size)
    return tars.list_tar(file, size)

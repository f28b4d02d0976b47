"""Indexes the archives that have no index yet. Processes that start together share the work."""

import contextlib
import errno
import fcntl
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO, cast

from humanize import naturalsize

from trainfeed.runtime import console, machine
from trainfeed.runtime.distributed import World
from trainfeed.video.sources.archives import tar_format, zip_format
from trainfeed.video.sources.archives.entries import CUT_SHORT, Listing
from trainfeed.video.sources.archives.index_files import Archive, ArchiveCatalog, cache_folder, is_complete, write_index
from trainfeed.video.sources.archives.volumes import JoinedFile, Volumes

_GZIP_MARK = b"\x1f\x8b"
_MAX_THREADS = 8
_REPORT_EVERY_S = 15
_POLL_S = 0.1


class _Interrupted(OSError):
    """Signals that another archive failed, or that the user pressed Ctrl-C."""


class _WatchedArchive(JoinedFile):
    """Records how far an archive has been read, and lets another thread stop the reading."""

    def __init__(self, volumes: Volumes, stop: threading.Event) -> None:
        super().__init__(volumes)
        self.reached = 0
        self._stop = stop

    def read(self, size: int = -1, /) -> bytes:
        if self._stop.is_set():
            raise _Interrupted
        data = super().read(size)
        self.reached = max(self.reached, self.tell())
        return data


def ensure(catalog: ArchiveCatalog) -> None:
    """Return once the catalog and the index of each of its archives are on disk."""
    missing = [archive for archive in catalog.archives if not is_complete(archive.index)]
    if not missing and catalog.is_complete():
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    if missing:
        _Indexing(missing).run()
    while not _write_unless_busy(catalog.path, catalog.is_complete, catalog.write):
        time.sleep(_POLL_S)
    done = {catalog.path.stem, *(archive.index.stem for archive in catalog.archives)}
    for part in cache_folder().glob("*.part"):  # a killed writer leaves its part behind
        if part.name.partition(".")[0] in done:
            with contextlib.suppress(OSError):
                part.unlink()


def _write_unless_busy(path: Path, is_done: Callable[[], bool], write: Callable[[], None]) -> bool:
    """Call `write` unless the file is done. Return False if another process is writing it now.

    The lock only saves work. On some storage it holds within one node only, or there is none.
    """
    if is_done():
        return True
    with open(path.with_suffix(".lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass
        if not is_done():
            write()
    return True


class _Indexing:
    """Indexes archives on several threads, and reports the progress."""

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
                    done, working = wait(working, _REPORT_EVERY_S, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if working:
                        self._report_progress()
            finally:
                self._stop.set()
        console.say(f"Indexed {what} in {console.seconds(time.monotonic() - started)}.")

    def _work(self) -> None:
        """Index the archives that no one else is working on, until all are done. A dead process frees its archive."""
        left = list(self._archives)
        while (left := [archive for archive in left if not self._try(archive)]) and not self._stop.wait(_POLL_S):
            pass

    def _try(self, archive: Archive) -> bool:
        path = archive.index
        return _write_unless_busy(path, lambda: is_complete(path), lambda: write_index(archive, self._list(archive)))

    def _list(self, archive: Archive) -> Listing:
        with _WatchedArchive(archive.volumes, self._stop) as file:
            self._files[archive] = file
            try:
                listing = _listing_of(cast(BinaryIO, file), archive.stamp[0], archive.encoding)
            except OSError as error:
                raise OSError(error.errno, error.strerror or str(error), archive.path) from error
        if archive.volumes.have_changed():
            raise OSError(errno.ESTALE, "it changed during indexing; wait until its download has ended", archive.path)
        # The first of two volumes may be short, and the member at which the listing ends then has wrong bytes.
        if listing.flaw and listing.entries and len(archive.volumes.paths) == 2:
            listing.entries[-1] = listing.entries[-1]._replace(flaw=CUT_SHORT)
        return listing

    def _report_progress(self) -> None:
        done = {archive for archive in self._archives if archive.index.exists()}
        read = sum(archive.stamp[0] for archive in done)
        read += sum(file.reached for archive, file in list(self._files.items()) if archive not in done)
        console.say(f"Indexed {len(done):,} of {len(self._archives):,} archives, {naturalsize(read)} of {self._total}.")


def _listing_of(file: BinaryIO, size: int, encoding: str) -> Listing:
    """List an archive. Its first bytes decide the format, not its name: some .tar.gz files are not compressed."""
    start = file.read(len(zip_format.MARK))
    file.seek(0)
    if start == zip_format.MARK:
        return zip_format.list_zip(file, encoding)
    if start.startswith(_GZIP_MARK):
        return tar_format.list_gzipped(file, size)
    return tar_format.list_tar(file, size)

"""Builds and reads the SQLite indexes: one for each archive, and a catalog for a set of them.

Each is written once. Processes that start together share the work.
"""

import errno
import fcntl
import hashlib
import json
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from humanize import naturalsize

from trainfeed.runtime import console, machine
from trainfeed.runtime.distributed import World
from trainfeed.runtime.upgrade import DOUBTFUL_ARCHIVE_NAME
from trainfeed.video.sources.archives import tar_format, zip_format
from trainfeed.video.sources.archives.contents import CUT_SHORT, Listing, Packing, Parts, SeekPoint, parts_of, read_at
from trainfeed.video.sources.archives.volumes import JoinedFile, Volumes
from trainfeed.video.sources.stored import Stamp

FORMAT_VERSION = 1
UTF_8 = "utf-8"  # macOS and many Linux tools write a zip's names in UTF-8 without setting its flag
_TAIL_BYTES = 4096  # a gzip file ends in its checksum
_TABLES = {".index": 3, ".catalog": 2}  # how many a complete file has
_COUNT_TABLES = "SELECT count(*) FROM sqlite_master WHERE type = 'table'"
_PARENT = "substr(key, instr(key, '/') + 1)"
_FILES_MAY_BE_LOST = "the archive is cut short, so files of this folder may be lost (download the archive again)"
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_THREADS = 8
_REPORT_EVERY_S = 15
_POLL_S = 0.1


def cache_folder() -> Path:
    """Return the folder of the indexes. It can follow HF_HOME, which clusters point at a large shared disk."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("HF_HOME") or "~/.cache"
    return Path(home).expanduser().absolute() / "trainfeed" / f"archives-v{FORMAT_VERSION}"


def digest_of(value: object) -> str:
    """Return a short hash of a value that can be written as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def joint_stamp(stamps: Sequence[Stamp]) -> Stamp:
    """Return the total size, and two numbers that change when any of the files does."""
    return stamps[0] if len(stamps) == 1 else (sum(size for size, _, _ in stamps), int(digest_of(stamps)[:15], 16), 0)


@dataclass(frozen=True)
class Archive:
    """Describes one version of one archive."""

    path: str  # of its first volume
    volumes: Volumes
    stamp: Stamp
    index: Path
    encoding: str  # of a zip's names, where it does not say

    @classmethod
    def at(cls, volumes: Volumes, encoding: str) -> "Archive":
        """Describe the archive in `volumes`, and choose the path of its index."""
        path, stamp = volumes.paths[0], joint_stamp(volumes.stamps)
        key = [os.path.realpath(path), stamp]
        index = cache_folder() / f"{digest_of(key)}.index"  # as release 0.2.0 named it, so that its indexes are reused
        if not is_complete(index) or _query(index, DOUBTFUL_ARCHIVE_NAME):
            index = index.with_stem(digest_of([*key, encoding]))
        return cls(path, volumes, stamp, index, encoding)

    def open(self) -> BinaryIO:
        """Open the archive's volumes as one file."""
        return cast(BinaryIO, JoinedFile(self.volumes))

    def points(self, offset: int, size: int) -> list[SeekPoint]:
        """Return the seek points that are needed to inflate a member's bytes."""
        first = "SELECT max(start) FROM points WHERE start <= ?"
        rows = _query(self.index, f"SELECT * FROM points WHERE start >= ({first}) AND start < ?", offset, offset + size)
        return sorted(SeekPoint(*row) for row in rows)


class IndexHeader(NamedTuple):
    """Holds what an index says about its archive as a whole."""

    flaw: str
    digest: str  # of what the archive holds: the same for a copy of it


class MemberRecord(NamedTuple):
    """Holds a catalog's row for one file or folder."""

    archive: int  # its position in `ArchiveCatalog.archives`
    key: str
    packing: Packing
    offset: int
    size: int
    flaw: str

    @property
    def parts(self) -> Parts:
        return tuple(reversed(self.key.split("/")[:-1]))


def _key(parts: Parts) -> str:
    """Return the path with its parts reversed, so that paths with the same end sort together."""
    return "".join(f"{part}/" for part in reversed(parts))


def write_index(archive: Archive, listing: Listing) -> None:
    """Write the index file of an archive from its listing."""
    with archive.open() as file:
        tail = read_at(file, max(archive.stamp[0] - _TAIL_BYTES, 0), _TAIL_BYTES)
    with _written(archive.index) as database:
        database.execute("CREATE TABLE about (flaw, digest)")
        database.execute("CREATE TABLE members (key, packing, offset, size, flaw)")
        database.execute("CREATE TABLE points (start INTEGER PRIMARY KEY, offset, bits, window)")
        database.execute("INSERT INTO about VALUES (?, ?)", (listing.flaw, digest_of([listing.entries, tail.hex()])))
        database.executemany("INSERT INTO members VALUES (?, ?, ?, ?, ?)", _members(listing))
        database.executemany("INSERT INTO points VALUES (?, ?, ?, ?)", listing.points)


def _members(listing: Listing) -> Iterator[tuple[str, Packing, int, int, str]]:
    """Yield an index row for each file, and for each folder above one."""
    folders: set[Parts] = set()
    doubtful: set[Parts] = set()  # folders that may have had more files in a lost end of the archive
    parent: Parts | None = None
    for entry in listing.entries:
        parts = parts_of(entry.name)
        if not parts or parts[0] in ("..", "__MACOSX"):
            continue
        yield _key(parts), entry.packing, entry.offset, entry.size, entry.flaw
        if parts[:-1] != parent:
            parent = parts[:-1]
            if parent in folders:
                doubtful.add(parent)
            folders.update(parts[:depth] for depth in range(len(parts)))
    if parent is not None:
        doubtful.update(parent[:depth] for depth in range(len(parent) + 1))
    for folder in folders:
        yield _key(folder), "folder", 0, 0, _FILES_MAY_BE_LOST if listing.flaw and folder in doubtful else ""


class ArchiveCatalog:
    """Finds a path among all the members of a set of archives. It holds none of them in memory."""

    def __init__(self, archives: Sequence[Archive]) -> None:
        self.archives = archives
        self.path = cache_folder() / f"{digest_of([archive.index.name for archive in archives])}.catalog"

    def is_complete(self) -> bool:
        """Return whether the catalog's file was fully written."""
        return is_complete(self.path, len(self.archives))

    def write(self) -> None:
        """Write the catalog by joining the indexes of its archives."""
        with _written(self.path, len(self.archives)) as database:
            database.execute("CREATE TABLE about (flaw, digest)")
            database.execute("CREATE TABLE members (archive, key, packing, offset, size, flaw)")
            for number, archive in enumerate(self.archives):
                members = _query(archive.index, "SELECT ?, * FROM members", number)
                database.executemany("INSERT INTO members VALUES (?, ?, ?, ?, ?, ?)", members)
                database.executemany("INSERT INTO about VALUES (?, ?)", _query(archive.index, "SELECT * FROM about"))
            database.execute("CREATE INDEX by_key ON members (key)")
            database.execute(f"CREATE INDEX by_parent ON members ({_PARENT})")

    def headers(self) -> list[IndexHeader]:
        """Return the header of each archive's index, in order."""
        return [IndexHeader(*row) for row in _query(self.path, "SELECT * FROM about ORDER BY rowid")]

    def named(self, paths: Sequence[Parts]) -> list[MemberRecord]:
        """Return the members whose path is exactly one of `paths`."""
        return self._rows(f"key IN ({', '.join('?' * len(paths))})", *map(_key, paths))

    def ending_in(self, parts: Parts, limit: int) -> list[MemberRecord]:
        """Return up to `limit` members whose path is longer than `parts` and ends in them."""
        key = _key(parts)
        return self._rows("key > ? AND key < ? LIMIT ?", key, key[:-1] + chr(ord("/") + 1), limit)

    def files_in(self, folder: MemberRecord) -> list[MemberRecord]:
        """Return the files directly in `folder`, within that folder's own archive."""
        return self._rows(f"{_PARENT} = ? AND archive = ? AND packing != 'folder'", folder.key, folder.archive)

    def _rows(self, condition: str, *values: object) -> list[MemberRecord]:
        return [MemberRecord(*row) for row in _query(self.path, f"SELECT * FROM members WHERE {condition}", *values)]


def is_complete(path: Path, archives: int = 1) -> bool:
    """Return whether an index, or a catalog of so many archives, was fully written. One commit adds all its rows."""
    try:
        return _query(path, "SELECT count(*) FROM about") == [(archives,)]
    except IndexFileError:
        return False


def _query(path: Path, statement: str, *values: object) -> list[tuple]:
    """Run a query on a new connection, since none may cross a fork. `immutable` takes no locks, which NFS may lack."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            try:
                return database.execute(statement, values).fetchall()
            except sqlite3.OperationalError:  # a missing table has no error code of its own, so count the tables
                if database.execute(_COUNT_TABLES).fetchone()[0] < _TABLES[path.suffix]:
                    raise sqlite3.DatabaseError("it lacks a table") from None
                raise
    except sqlite3.DatabaseError as error:
        if type(error) is sqlite3.DatabaseError:  # the file is bad, not the storage
            path.unlink(missing_ok=True)
        raise IndexFileError(path, error) from None


class IndexFileError(OSError):
    """Signals that an index cannot be read. A damaged one has been deleted, and can be written again."""

    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(errno.EIO, f"the archive index {str(path)!r} cannot be read ({cause})")
        self.path = path


@contextmanager
def _written(path: Path, archives: int = 1) -> Iterator[sqlite3.Connection]:
    """Yield a database that appears at `path` atomically. Many processes may write it at once, with no lock."""
    part = path.with_name(f"{path.stem}.{uuid.uuid4().hex}.part")
    try:
        with closing(sqlite3.connect(f"{part.as_uri()}?nolock=1", uri=True)) as database, database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database  # the commit then flushes the file to the disk
        if not is_complete(path, archives):  # over NFS, replacing a file fails the reads of those who have it open
            os.replace(part, path)
    except (sqlite3.OperationalError, FileNotFoundError) as error:
        if not is_complete(path, archives):  # otherwise another writer finished first, and removed our part
            raise OSError(f"cannot write {str(part)!r}: {error}") from None
    finally:
        part.unlink(missing_ok=True)


class _WatchedArchive(JoinedFile):
    """Records how far an archive has been read, and lets another thread stop the reading."""

    def __init__(self, volumes: Volumes, stop: threading.Event) -> None:
        super().__init__(volumes)
        self.reached = 0
        self._stop = stop

    def read(self, size: int = -1, /) -> bytes:
        if self._stop.is_set():
            raise OSError("another archive failed, or the user pressed Ctrl-C")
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
            with suppress(OSError):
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
    start = file.read(len(zip_format.MAGIC))
    file.seek(0)
    if start == zip_format.MAGIC:
        return zip_format.list_zip(file, encoding)
    if start.startswith(_GZIP_MAGIC):
        return tar_format.list_gzipped(file, size)
    return tar_format.list_tar(file, size)

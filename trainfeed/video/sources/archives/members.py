"""Presents a file or a folder in an archive to the reader, as a `Stored`."""

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import BinaryIO

from trainfeed.video.sources.archives import tar_format, zip_format
from trainfeed.video.sources.archives.contents import CUT_SHORT, MemberContents, MemberFile, Plain
from trainfeed.video.sources.archives.index import Archive, ArchiveCatalog, MemberRecord, joint_stamp
from trainfeed.video.sources.stored import Identity, Stored

MAX_MEMBER_BYTES = 32 << 30
_SMALL_BYTES = 1 << 20  # such a member is checked about as fast as its marker file is looked up


def describe(catalog: ArchiveCatalog, row: MemberRecord) -> str:
    """Return a member's path and its archive, for messages."""
    return f"{'/'.join(row.parts)!r} in {catalog.archives[row.archive].path!r}"


def ambiguous(catalog: ArchiveCatalog, first: MemberRecord, second: MemberRecord) -> OSError:
    """Return the error for a path that matches two members."""
    return OSError(
        f"it fits both {describe(catalog, first)} and {describe(catalog, second)} (give more of its path, starting "
        "with its archive's folder or name, or narrow video_archives)"
    )


def latest_versions(rows: Sequence[MemberRecord]) -> list[MemberRecord]:
    """Keep only the last member of each name in an archive. `tar -r` adds a new version, which unpacking keeps."""
    by_offset = sorted(rows, key=lambda row: row.offset)
    latest = set({(row.archive, row.key, row.packing == "folder"): row for row in by_offset}.values())
    return [row for row in rows if row in latest]


def _name(archive: Archive, row: MemberRecord) -> str:
    return os.path.join(archive.path, *row.parts)


class Member(Stored):
    """Reads one file in an archive."""

    def __init__(self, catalog: ArchiveCatalog, row: MemberRecord) -> None:
        self._catalog, self._row = catalog, row
        self._archive = catalog.archives[row.archive]
        self._contents: MemberContents | None = None
        self.name, self.holder = _name(self._archive, row), self._archive.path

    def identity(self) -> Identity:
        self._archive.volumes.check(0, os.stat(self._archive.path))  # the others are checked as they are found or read
        self._check()
        _, written, changed = self._archive.stamp
        return self.name, self._row.size, written, changed

    def open(self) -> MemberFile:
        self._check()
        file = self._archive.open()
        try:
            self._contents = self._contents or self._find_contents(file)
        except BaseException:
            file.close()
            raise
        return MemberFile(file, self._contents)

    def verify(self) -> None:
        """Check a zip member's CRC. A large member is checked once, and a marker file beside the index records it."""
        row = self._row
        marker = self._archive.index.with_suffix(".verified") / str(row.offset)
        if row.packing not in ("stored", "deflated") or (row.size > _SMALL_BYTES and marker.exists()):
            return
        self._check()
        with self._archive.open() as file:
            zip_format.check_member(file, row.offset, row.size)
        if row.size > _SMALL_BYTES:
            with contextlib.suppress(OSError):  # without the marker it is only checked again
                marker.parent.mkdir(exist_ok=True)
                marker.touch()

    def _check(self) -> None:
        flaw = self._row.flaw
        if flaw == CUT_SHORT and self._archive.volumes.flaw:
            flaw = f"the archive {self._archive.volumes.flaw}"
        if not flaw and self._row.size > MAX_MEMBER_BYTES:
            flaw = f"it has {self._row.size:,} bytes, over the limit of {MAX_MEMBER_BYTES >> 30} GiB (unpack this file)"
        if flaw:
            raise OSError(f"it is {describe(self._catalog, self._row)}, but {flaw}")

    def _find_contents(self, file: BinaryIO) -> MemberContents:
        packing, offset, size = self._row.packing, self._row.offset, self._row.size
        if packing == "gzip":
            return tar_format.Gzipped(offset, size, self._archive.points(offset, size))
        if packing != "plain":
            _, offset = zip_format.header_at(file, offset)
        return zip_format.Deflated(offset, size) if packing == "deflated" else Plain(offset, size)


class Folder(Stored):
    """Lists a folder in an archive. If archives were split by size, several can each hold a part of it."""

    def __init__(self, catalog: ArchiveCatalog, rows: Sequence[MemberRecord]) -> None:
        self._catalog, self._rows = catalog, rows
        self._archives = [catalog.archives[row.archive] for row in rows]
        self.name, self.holder = _name(self._archives[0], rows[0]), self._archives[0].path

    def is_folder(self) -> bool:
        return True

    def open(self) -> MemberFile:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))

    def identity(self) -> Identity:
        return self.name, *joint_stamp([archive.stamp for archive in self._archives])

    def files(self) -> list[Member]:
        files: dict[str, MemberRecord] = {}
        for folder in self._rows:
            if folder.flaw:
                raise OSError(f"it is {describe(self._catalog, folder)}, but {folder.flaw}")
            for row in latest_versions(self._catalog.files_in(folder)):
                if files.setdefault(row.key, row) is not row:
                    raise ambiguous(self._catalog, files[row.key], row)
        return [Member(self._catalog, row) for row in files.values()]


class Missing(Stored):
    """Stands for a file that is neither on disk nor in an archive, to give a more helpful error than the system's."""

    def __init__(self, path: str, why: str) -> None:
        self.name = self.holder = path
        self._why = why

    def open(self) -> MemberFile:
        raise FileNotFoundError(errno.ENOENT, self._why)

    def identity(self) -> Identity:
        raise FileNotFoundError(errno.ENOENT, self._why)

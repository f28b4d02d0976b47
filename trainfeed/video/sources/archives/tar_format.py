"""Lists the files in a tar or a tar.gz, and seeks in a tar.gz with indexed_gzip.

That library holds a file's whole index in memory, about 3% of the file, and a shuffled data set reads from every
archive in turn. So its seek points are kept on disk, and it is handed only the one that a read needs, in the format
that its zran.h documents.
"""

import bisect
import errno
import io
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

import numpy as np
from indexed_gzip import IndexedGzipFile, ZranError

from trainfeed.video.sources.archives import contents
from trainfeed.video.sources.archives.contents import CUT_SHORT, Entry, Listing, Packing, SeekPoint, damaged

_NO_ARCHIVE = "is not a zip, tar or tar.gz file, or its start is lost"
_MAX_PADDING = 1 << 20
_ZRAN_HEADER = struct.Struct("<5sBBQQIII")  # magic, version, 0, size, inflated size, spacing, window size, point count
_ZRAN_POINT = struct.Struct("<QQBB")  # offset, start, bits, whether it has a window
_WINDOW_BYTES = 1 << 15
_SPACING = 1 << 20
_MAX_POINTS = 8192  # bounds the memory that indexing takes
_MAX_BLOCK_BYTES = 1 << 30


def list_gzipped(file: BinaryIO, size: int) -> Listing:
    """List a tar.gz of `size` bytes, with its seek points."""
    points, is_intact = find_points(file, size)
    inflated = points[-1].start if points else 0
    with contents.MemberFile(file, Gzipped(0, inflated, points)) as tar:
        listing = list_tar(cast(BinaryIO, tar), inflated, "gzip")
    listing.points = points
    if not is_intact and not listing.flaw:
        listing.flaw = "fails its checksum, so one of its files may be damaged (download it again)"
    return listing


def list_tar(file: BinaryIO, size: int, packing: Packing = "plain") -> Listing:
    """List a tar of `size` bytes. If it is damaged, list the files up to the damage."""
    entries, end = [], 0
    # A TarError is ignored here, because the bytes after the last member show better what is wrong.
    with _ignoring_damage(), suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        while (member := tar.next()) is not None:
            end = tar.offset
            if not member.isdir():
                flaw = _flaw(member, size)
                entries.append(Entry(member.name, packing, member.offset_data, member.size, flaw, int(member.mtime)))
    file.seek(end)
    if size - end <= _MAX_PADDING and file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
        return Listing(entries)
    if not end:
        return Listing(flaw=_NO_ARCHIVE)
    return Listing(entries, flaw="is cut short or damaged, and its later files are lost (download it again)")


def _flaw(member: tarfile.TarInfo, archive_size: int) -> str:
    if member.issym() or member.islnk():
        return contents.link_flaw(member.linkname)
    if not member.isfile() or member.issparse():
        return "it is a sparse file or a device, which cannot be read in place"
    return CUT_SHORT if member.offset_data + member.size > archive_size else ""


class Gzipped(contents.BlockContents):
    """Reads a member of a tar.gz. `points` must begin with the last one at or before `offset`."""

    def __init__(self, offset: int, size: int, points: Sequence[SeekPoint]) -> None:
        super().__init__(offset, size, [point.start - offset for point in points])
        self._points = points

    def _inflate(self, archive: BinaryIO, block: int) -> bytes:
        return inflate(archive, self._points[block], self._length(block))


def find_points(file: BinaryIO, size: int) -> tuple[list[SeekPoint], bool]:
    """Inflate the file once. Return its seek points (the last ends the readable data) and whether it is intact."""
    spacing = max(_SPACING, size // _MAX_POINTS)
    points, is_intact = [], True
    with IndexedGzipFile(fileobj=file, spacing=spacing) as gzip, tempfile.TemporaryDirectory() as folder:
        try:
            gzip.build_full_index()
        except ZranError as error:
            _raise_if_storage_error(error)
            is_intact = False
        gzip.export_index(f"{folder}/index")
        with open(f"{folder}/index", "rb") as index:
            *_, count = _ZRAN_HEADER.unpack(index.read(_ZRAN_HEADER.size))
            for offset, start, bits, has_window in _ZRAN_POINT.iter_unpack(index.read(count * _ZRAN_POINT.size)):
                point = SeekPoint(start, offset, bits, b"")
                if has_window and offset < size:
                    point = point._replace(window=_used_part(file, point, index.read(_WINDOW_BYTES)))
                points.append(point)
    if points and not is_intact:
        last = points[-1]
        readable = bisect.bisect(range(1, 2 * spacing), False, key=lambda count: not _reaches(file, last, count))
        points.append(SeekPoint(last.start + readable, size, 0, b""))
    return list({point.start: point for point in points}.values()), is_intact


def inflate(file: BinaryIO, point: SeekPoint, count: int) -> bytes:
    """Return `count` inflated bytes from `point` on, or fewer if the file ends."""
    return _inflate(file, point, zlib.decompress(point.window) if point.window else bytes(_WINDOW_BYTES), count)


def _inflate(file: BinaryIO, point: SeekPoint, window: bytes, count: int) -> bytes:
    if count > _MAX_BLOCK_BYTES:
        raise damaged(f"one block inflates to over {_MAX_BLOCK_BYTES >> 30} GiB")
    size = file.seek(0, io.SEEK_END)
    # It takes a point at 0 for the gzip header, so ours comes second, at 1.
    index = _ZRAN_HEADER.pack(b"GZIDX", 1, 0, size, 0, _SPACING, _WINDOW_BYTES, 2)
    index += _ZRAN_POINT.pack(0, 0, 0, False) + _ZRAN_POINT.pack(point.offset, 1, point.bits, True) + window
    try:
        with IndexedGzipFile(fileobj=file, auto_build=False, buffer_size=1, readbuf_size=2 * _WINDOW_BYTES) as gzip:
            gzip.import_index(fileobj=io.BytesIO(index))
            gzip.raw.seek(1)
            data: bytes = gzip.raw.read(count)
    except ZranError as error:
        _raise_if_storage_error(error)
        raise damaged("it cannot be inflated") from None
    return data


def _raise_if_storage_error(error: ZranError) -> None:
    if isinstance(error.__cause__, OSError):
        raise error.__cause__ from None


@contextmanager
def _ignoring_damage() -> Iterator[None]:
    """Suppress the errors that `damaged` makes, but not those of the storage."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EBADMSG:
            raise


def _reaches(file: BinaryIO, point: SeekPoint, count: int) -> bool:
    with _ignoring_damage():
        return len(inflate(file, point, count)) == count
    return False


def _used_part(file: BinaryIO, point: SeekPoint, window: bytes) -> bytes:
    """Return the window, deflated, with zeros for the bytes that nothing copies. In video that is nearly all.

    To see which bytes are copied, this inflates with windows whose bytes hold their own positions.
    """
    positions = np.arange(_WINDOW_BYTES)

    def inflated_after(marks: np.ndarray) -> np.ndarray:
        return np.frombuffer(_inflate(file, point, marks.astype(np.uint8).tobytes(), _WINDOW_BYTES), np.uint8)

    used = positions
    with _ignoring_damage():
        low = inflated_after(positions)
        is_copied = low != inflated_after(~positions)
        if not is_copied.any():
            return b""
        used = inflated_after(positions >> 8)[is_copied].astype(np.int64) << 8 | low[is_copied]
    kept = np.zeros(_WINDOW_BYTES, np.uint8)
    kept[used] = np.frombuffer(window, np.uint8)[used]
    return zlib.compress(kept.tobytes())

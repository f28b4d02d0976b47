"""Seeks in a gzip file, with indexed_gzip.

That library holds a file's whole index in memory, about 3% of the file, and a shuffled data set reads from every
archive in turn. So its seek points are kept on disk, and it is handed only the one that a read needs, in the format
that its zran.h documents.
"""

import bisect
import io
import struct
import tempfile
import zlib
from typing import BinaryIO

import numpy as np
from indexed_gzip import IndexedGzipFile, ZranError

from trainfeed.video.sources.archives.entries import SeekPoint, damaged, is_damage

_HEADER = struct.Struct("<5sBBQQIII")  # mark, version, 0, size, inflated size, spacing, window size, number of points
_POINT = struct.Struct("<QQBB")  # offset, start, bits, whether it has a window
_WINDOW_BYTES = 1 << 15
_SPACING = 1 << 20
_MAX_POINTS = 8192  # bounds the memory that indexing takes
_MAX_BLOCK_BYTES = 1 << 30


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
            *_, count = _HEADER.unpack(index.read(_HEADER.size))
            for offset, start, bits, has_window in _POINT.iter_unpack(index.read(count * _POINT.size)):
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
    index = _HEADER.pack(b"GZIDX", 1, 0, size, 0, _SPACING, _WINDOW_BYTES, 2)
    index += _POINT.pack(0, 0, 0, False) + _POINT.pack(point.offset, 1, point.bits, True) + window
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


def _reaches(file: BinaryIO, point: SeekPoint, count: int) -> bool:
    try:
        return len(inflate(file, point, count)) == count
    except OSError as error:
        if not is_damage(error):
            raise
        return False


def _used_part(file: BinaryIO, point: SeekPoint, window: bytes) -> bytes:
    """Return the window, deflated, with zeros for the bytes that nothing copies. In video that is nearly all.

    To see which bytes are copied, this inflates with windows whose bytes hold their own positions.
    """
    positions = np.arange(_WINDOW_BYTES)

    def inflated_after(marks: np.ndarray) -> np.ndarray:
        return np.frombuffer(_inflate(file, point, marks.astype(np.uint8).tobytes(), _WINDOW_BYTES), np.uint8)

    try:
        low = inflated_after(positions)
        is_copied = low != inflated_after(~positions)
        if not is_copied.any():
            return b""
        used = inflated_after(positions >> 8)[is_copied].astype(np.int64) << 8 | low[is_copied]
    except OSError as error:
        if not is_damage(error):
            raise
        used = positions
    kept = np.zeros(_WINDOW_BYTES, np.uint8)
    kept[used] = np.frombuffer(window, np.uint8)[used]
    return zlib.compress(kept.tobytes())

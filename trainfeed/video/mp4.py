"""Reads a plain MP4's packets from its sample tables, so that indexing a long file does not read all of it."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from trainfeed.video.index import Ints, Scan, in_display_order
from trainfeed.video.track import Track

# Below this, demuxing is as cheap, and it also finds damage.
MIN_FILE_BYTES = 4 << 20
_MAX_MOOV_BYTES = 256 << 20
_CODECS = ("h264", "hevc", "av1", "vp9")
_NORMAL_RATE = 1 << 16


class _NotPlain(Exception):
    pass


def read_tables(track: Track) -> Scan | None:
    """Return what `scan_packets` would, or None unless the file is whole, unfragmented and untrimmed."""
    source, stream = track.source, track.stream
    if source.is_url or not track.container.format.name.startswith("mov,"):
        return None
    if stream.codec_context.codec.canonical_name not in _CODECS:
        return None
    with source.open_file() as file:
        size = file.seek(0, os.SEEK_END)
        if size < MIN_FILE_BYTES:
            return None
        try:
            pts, dts, keys, last_length = _video_samples(_moov(file, size), stream.id, stream.frames)
        except (_NotPlain, LookupError, ValueError, ZeroDivisionError, struct.error):
            return None
    # FFmpeg shifts the times by the edit list. Its first packet says by how much.
    first = next(track.packets(), None)
    if first is None or first.pts is None or first.dts is None or first.is_discard or not first.is_keyframe:
        track.reopen()
        return None
    packets = in_display_order(pts + (first.pts - pts[0]), keys, dts[keys] + first.dts, keys[:0])
    if packets is None:
        track.reopen()
        return None
    return Scan(packets, last_length)


def _moov(file: BinaryIO, size: int) -> memoryview:
    position, moov = 0, None
    while position < size:
        file.seek(position)
        header = file.read(16)
        length, name = struct.unpack_from(">I4s", header)
        start = 16 if length == 1 else 8
        length = struct.unpack_from(">Q", header, 8)[0] if length == 1 else length
        if length < start or position + length > size or name == b"moof":
            raise _NotPlain
        if name == b"moov":
            if moov is not None or length > _MAX_MOOV_BYTES:
                raise _NotPlain
            file.seek(position + start)
            moov = memoryview(file.read(length - start))
        position += length
    if moov is None:
        raise _NotPlain
    return moov


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        length, name = struct.unpack_from(">I4s", data)
        if not 8 <= length <= len(data):
            raise _NotPlain
        yield name, data[8:length]
        data = data[length:]


def _inside(data: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    for name in path:
        data = dict(_boxes(data))[name]
    return dict(_boxes(data))


def _after_dates(header: memoryview) -> int:
    """The field after a header's two dates: a time scale, or a track's id."""
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _table(box: memoryview, columns: int) -> Ints:
    (rows,) = struct.unpack_from(">I", box, 4)
    return np.frombuffer(box, ">i4", rows * columns, 8).astype(np.int64).reshape(rows, columns)


def _per_sample(box: memoryview, samples: int) -> Ints:
    counts, values = _table(box, 2).T
    if counts.sum() != samples:
        raise _NotPlain
    return np.repeat(values, counts)


def _video_samples(moov: memoryview, track_id: int, samples: int) -> tuple[Ints, Ints, Ints, int]:
    (trak,) = (box for name, box in _boxes(moov) if name == b"trak" and _after_dates(_inside(box)[b"tkhd"]) == track_id)
    tables = _inside(trak, b"mdia", b"minf", b"stbl")
    if struct.unpack_from(">I", tables[b"stsd"], 4)[0] != 1:  # the codec's parameters change on the way
        raise _NotPlain
    lengths = _per_sample(tables[b"stts"], samples)
    dts = np.cumsum(lengths) - lengths
    pts = dts + (_per_sample(tables[b"ctts"], samples) if b"ctts" in tables else 0)
    keys = _table(tables[b"stss"], 1)[:, 0] - 1 if b"stss" in tables else np.arange(samples)
    if np.any(lengths[:-1] <= 0) or keys[0] != 0 or keys[-1] >= samples or np.any(np.diff(keys) <= 0):
        raise _NotPlain

    if b"edts" in _inside(trak):
        edit_list = _inside(trak, b"edts")[b"elst"]
        (count,) = struct.unpack_from(">I", edit_list, 4)
        entry = struct.Struct(">Qqi" if edit_list[0] else ">Iii")
        edits = [entry.unpack_from(edit_list, 8 + n * entry.size) for n in range(count)]
        ((length, start, rate),) = edits[1:] if edits[0][1] == -1 else edits  # -1 only delays the start
        ticks = length * _after_dates(_inside(trak, b"mdia")[b"mdhd"]) // _after_dates(_inside(moov)[b"mvhd"])
        if rate != _NORMAL_RATE or not 0 <= start <= pts.min() or start + ticks <= pts.max():
            raise _NotPlain
    return pts, dts, keys, int(lengths[pts.argmax()])

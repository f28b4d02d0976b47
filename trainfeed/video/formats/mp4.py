"""Reads a plain MP4's packets from its sample tables, so that indexing a long file does not read all of it.

An MP4 is made of boxes (ISO/IEC 14496-12). No length or count in them is trusted.

A sample is a packet. The tables give each one's length in time (stts), the delay until it is shown (ctts) and its size
(stsz), which are key frames (stss), how many each chunk of the file holds (stsc) and where the chunks are (stco, co64).
"""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

from trainfeed.video.index import Ints, Scan, in_display_order
from trainfeed.video.sources.source import WatchedFile
from trainfeed.video.track import Track, packet_check, units_are_valid

_MAX_BOX_BYTES = 256 << 20
_BOX_HEADER = struct.Struct(">I4s")
# Below this, the whole file is cheap to read, which also finds damage.
MIN_FILE_BYTES = 4 << 20
_CODECS = ("h264", "hevc", "av1", "vp9")
_PROTECTED = (b"encv", b"drmi")  # sample entries of Common Encryption, and of FairPlay
_MAX_CORRECTION = 480_000  # ticks. FFmpeg takes a length that is less negative for a correction (max_stts_delta)
_NORMAL_RATE = 1 << 16
_MAX_SPOT_CHECKS = 8
_MAX_SAMPLE_BYTES = 64 << 20


class BadBox(Exception):
    """Signals that a box is missing, repeated or invalid, or holds something that only FFmpeg should interpret."""


@dataclass(frozen=True)
class ByteRange:
    """Says where a top-level box's content lies. In a file that was cut short, it can end after the file does."""

    name: bytes
    start: int
    end: int


def top_level(file: WatchedFile, size: int) -> Iterator[ByteRange]:
    """Yield the top-level boxes of a file of `size` bytes, up to the first invalid header."""
    position = 0
    while position < size:
        header = file.read_at(position, 16)
        length, name, header_bytes = int.from_bytes(header[:4], "big"), header[4:8], 8
        if length == 1:
            length, header_bytes = int.from_bytes(header[8:], "big"), 16
        elif length == 0:  # to the end of the file
            length = size - position
        if len(header) < header_bytes or length < header_bytes:
            return
        yield ByteRange(name, position + header_bytes, position + length)
        position += length


@dataclass(frozen=True)
class Box:
    """Holds a box's content in memory. Its methods raise BadBox if the content is invalid."""

    data: memoryview
    _found: dict[bytes, list["Box"]] = field(default_factory=dict)  # children, by name

    @classmethod
    def read(cls, file: WatchedFile, extent: ByteRange, size: int) -> "Box":
        """Read a top-level box from a file of `size` bytes."""
        if extent.end > size or extent.end - extent.start > _MAX_BOX_BYTES:
            raise BadBox
        return cls(memoryview(file.read_at(extent.start, extent.end - extent.start)))

    def children(self, wanted: bytes) -> list["Box"]:
        """Return the boxes named `wanted` that lie directly in this one."""
        if wanted not in self._found:
            self._found[wanted] = list(self._search(wanted))
        return self._found[wanted]

    def _search(self, wanted: bytes) -> Iterator["Box"]:
        data, position = self.data, 0
        while position + 8 <= len(data):
            length, name = _BOX_HEADER.unpack_from(data, position)
            if not 8 <= length <= len(data) - position:
                raise BadBox
            if name == wanted:
                yield Box(data[position + 8 : position + length])
            position += length

    def has(self, name: bytes) -> bool:
        """Return whether a box of this name lies directly in this one."""
        return bool(self.children(name))

    def child(self, *path: bytes) -> "Box":
        """Return the only box at `path` below this one."""
        box = self
        for name in path:
            found = box.children(name)
            if len(found) != 1:
                raise BadBox
            box = found[0]
        return box

    def number(self, offset: int, size: int = 4, signed: bool = False) -> int:
        """Return the big-endian integer of `size` bytes at `offset`."""
        if offset + size > len(self.data):
            raise BadBox
        return int.from_bytes(self.data[offset : offset + size], "big", signed=signed)

    @property
    def time_bytes(self) -> int:
        """Return the size of the times and dates in a box that starts with its version."""
        return 8 if self.number(0, 1) == 1 else 4

    def after_dates(self) -> int:
        """Return the field after a header's two dates: a time scale, or a track's id."""
        return self.number(4 + 2 * self.time_bytes)

    def table(self, columns: int, kind: str = ">u4", count_at: int = 4) -> NDArray[np.int64]:
        """Return the rows that follow a count. The count is checked against the box before anything is allocated."""
        rows, start = self.number(count_at), count_at + 4
        if start + rows * columns * np.dtype(kind).itemsize > len(self.data):
            raise BadBox
        return np.frombuffer(self.data, kind, rows * columns, start).astype(np.int64).reshape(rows, columns)


@dataclass(frozen=True)
class _Samples:
    """Lists a track's samples in stored order. Times are in the track's ticks."""

    pts: Ints
    dts: Ints
    lengths: Ints
    keys: Ints  # positions of the key frames


def read_tables(track: Track, small_too: bool = False) -> Scan | None:
    """Return what `scan_packets` would, or None unless the file is complete, unfragmented and untrimmed.

    With `small_too`, a small file is read this way too, and each of its samples is checked as demuxing would. Its key
    frames are then those that the tables list, which need not be those that FFmpeg finds in the stream.
    """
    if track.source.fetched_by_ffmpeg or not track.container.format.name.startswith("mov,"):
        return None
    if track.stream.codec_context.codec.canonical_name not in _CODECS:
        return None
    with track.source.file() as file:
        size = file.size()
        if size < MIN_FILE_BYTES and not small_too:
            return None
        try:
            samples = _video_samples(file, size, track.stream)
        except BadBox:
            return None
    scan = _as_demuxed(samples, next(track.packets(), None))
    if scan is None:
        track.reopen()
    return scan


def why_unreadable(track: Track) -> str | None:
    """Return what an MP4's header shows to be wrong with its video, where FFmpeg would go on and give nonsense."""
    if track.source.fetched_by_ffmpeg or not track.container.format.name.startswith("mov,"):
        return None
    with track.source.file() as file, contextlib.suppress(BadBox):
        size = file.size()
        for moov in (Box.read(file, box, size) for box in top_level(file, size) if box.name == b"moov"):
            for trak in _traks_of(moov, track.stream):
                return _flaw(_tables(trak))
    return None


def _flaw(tables: Box) -> str | None:
    if tables.child(b"stsd").data[12:16] in _PROTECTED:
        return "its video track is encrypted, as in a DRM-protected download (use a copy that is not)"
    if np.any(tables.child(b"stts").table(2, ">i4")[:, 1] < -_MAX_CORRECTION):
        return "its frame times are damaged (copy or download it again)"
    return None


def _traks_of(moov: Box, stream: av.VideoStream) -> list[Box]:
    return [trak for trak in moov.children(b"trak") if trak.child(b"tkhd").after_dates() == stream.id]


def _as_demuxed(samples: _Samples, first: av.Packet | None) -> Scan | None:
    """Return the scan with FFmpeg's times, which the edit list shifts. The first packet shows by how much."""
    if first is None or first.pts is None or first.dts is None or first.is_discard or not first.is_keyframe:
        return None
    # FFmpeg 7 can take a packet's length from the codec's own header.
    if np.all(samples.lengths == samples.lengths[0]) and first.duration != samples.lengths[0]:
        return None
    pts = samples.pts + (first.pts - samples.pts[0])
    packets = in_display_order(pts, samples.keys, samples.dts[samples.keys] + first.dts, np.empty(0, np.int64))
    return None if packets is None else Scan(packets, int(samples.lengths[pts.argmax()]))


def _require(condition: object) -> None:
    if not condition:
        raise BadBox


def _video_samples(file: WatchedFile, size: int, stream: av.VideoStream) -> _Samples:
    moov, media = _layout(file, size)
    traks = _traks_of(moov, stream)
    _require(len(traks) == 1 and not _flaw(_tables(traks[0])))
    tables = _tables(traks[0])
    _require(tables.child(b"stsd").number(4) == 1)  # or else the codec's parameters change on the way
    sizes = _sizes(tables)
    _require(len(sizes) == stream.frames)
    samples = _times(tables, len(sizes))
    _check_header(traks[0].child(b"mdia", b"mdhd"), samples, stream)
    _check_untrimmed(moov, traks[0], samples)
    _check_other_tracks(moov, size)
    offsets = _check_media(file, moov, media, tables, sizes, stream)
    if size < MIN_FILE_BYTES:
        _require(units_are_valid(stream.codec_context, file.read_at(0, size), offsets, sizes))
    return samples


def _check_header(header: Box, samples: _Samples, stream: av.VideoStream) -> None:
    scale, duration = header.after_dates(), header.number(8 + 2 * header.time_bytes, header.time_bytes)
    _require(scale and stream.time_base == Fraction(1, scale))
    # No later sample confirms the last one's length, and it ends the video unless frames are reordered.
    if samples.pts[-1] == samples.pts.max() and 0 < duration < int(samples.lengths.sum()):
        raise BadBox


def _check_other_tracks(moov: Box, size: int) -> None:
    """Check the sample sizes of every track, since FFmpeg stops at an unreadable sample in any of them."""
    for trak in moov.children(b"trak"):
        for stsz in _tables(trak).children(b"stsz"):
            at_least = stsz.number(4) or stsz.table(1, count_at=8).sum()
            _require(at_least <= size)


def _check_media(
    file: WatchedFile, moov: Box, media: list[ByteRange], tables: Box, sizes: Ints, stream: av.VideoStream
) -> Ints:
    """Check that the samples lie where the tables say, and return where each starts."""
    offsets, last_in_chunk = _offsets(tables, sizes)
    ends = offsets + sizes
    _require(offsets[0] >= media[0].start and ends[-1] <= media[-1].end)
    # A chunk that does not end where another begins may have a wrong size or offset. The last may not have arrived.
    starts = [_chunk_offsets(_tables(trak)) for trak in moov.children(b"trak")]
    borders, chunk_ends = np.sort(np.concatenate([*starts, [box.end for box in media]])), ends[last_in_chunk]
    loose = last_in_chunk[borders.take(borders.searchsorted(chunk_ends), mode="clip") != chunk_ends].tolist()
    suspects = {*loose[:_MAX_SPOT_CHECKS], len(sizes) - 1}
    if loose:  # a wrong size can move the last sample onto the start of another
        suspects.update(range(max(loose[0] - _MAX_SPOT_CHECKS, 0), loose[0]))
    holds_one_frame = packet_check(stream.codec_context)
    for sample in sorted(suspects):
        data = file.read_at(int(offsets[sample]), int(sizes[sample]))
        _require(holds_one_frame and any(data) and holds_one_frame(av.Packet(data)))
    return offsets


def _layout(file: WatchedFile, size: int) -> tuple[Box, list[ByteRange]]:
    """Return the box that holds the tables, and the boxes that hold the samples."""
    moovs, media, end = [], [], 0
    for box in top_level(file, size):
        _require(box.name != b"moof")
        if box.name == b"moov":
            moovs.append(box)
        elif box.name == b"mdat":
            media.append(box)
        end = box.end
    _require(end == size and len(moovs) == 1 and media)
    return Box.read(file, moovs[0], size), media


def _tables(trak: Box) -> Box:
    return trak.child(b"mdia", b"minf", b"stbl")


def _sizes(tables: Box) -> Ints:
    """Return each sample's size. This table has a row for each, so the file's own size limits every array here."""
    stsz = tables.child(b"stsz")
    _require(stsz.number(4) == 0)  # or else all have one size
    sizes = stsz.table(1, count_at=8)[:, 0]
    _require(len(sizes) and sizes.min() > 0 and sizes.max() <= _MAX_SAMPLE_BYTES)
    return sizes


def _per_sample(box: Box, samples: int) -> Ints:
    """Expand a table of (count, value) to one value for each sample."""
    counts, values = box.table(2, ">i4").T
    _require(np.all(counts > 0) and counts.sum() == samples)
    return np.repeat(values, counts)


def _times(tables: Box, count: int) -> _Samples:
    lengths = _per_sample(tables.child(b"stts"), count)
    _require(np.all(lengths[:-1] > 0) and lengths[-1] >= 0)
    _require(lengths[-1] > 0 or np.all(lengths[:-1] == lengths[0]))  # or else FFmpeg guesses the last
    dts = np.cumsum(lengths) - lengths
    pts = dts + _per_sample(tables.child(b"ctts"), count) if tables.has(b"ctts") else dts
    keys = tables.child(b"stss").table(1)[:, 0] - 1 if tables.has(b"stss") else np.arange(count)
    _require(len(keys) and keys[0] == 0 and keys[-1] < count and np.all(np.diff(keys) > 0))
    return _Samples(pts, dts, lengths, keys)


def _chunk_offsets(tables: Box) -> Ints:
    if tables.has(b"co64"):
        return tables.child(b"co64").table(1, ">i8")[:, 0]
    return tables.child(b"stco").table(1)[:, 0]


def _offsets(tables: Box, sizes: Ints) -> tuple[Ints, Ints]:
    """Return where each sample starts in the file, and which samples end a chunk."""
    chunks = _chunk_offsets(tables)
    first_chunks, counts, descriptions = tables.child(b"stsc").table(3).T
    repeats = np.diff(first_chunks, append=len(chunks) + 1)
    _require(len(counts) and first_chunks[0] == 1 and np.all(repeats > 0) and np.all(descriptions == 1))
    per_chunk = np.repeat(counts, repeats)
    _require(per_chunk.min() > 0 and per_chunk.sum() == len(sizes))
    last_in_chunk = np.cumsum(per_chunk) - 1
    bytes_before = np.cumsum(sizes) - sizes
    offsets = bytes_before + np.repeat(chunks - bytes_before[last_in_chunk + 1 - per_chunk], per_chunk)
    _require(np.all(np.diff(offsets) >= sizes[:-1]))  # or else samples overlap, or are out of order
    return offsets, last_in_chunk


def _check_untrimmed(moov: Box, trak: Box, samples: _Samples) -> None:
    """Check that an edit list shows every sample once and at normal speed. It may delay the start."""
    if not trak.has(b"edts"):
        return
    edits = trak.child(b"edts", b"elst")
    width = edits.time_bytes
    row_bytes = 2 * width + 4  # its length in the movie's ticks, its start in the track's, and its rate
    count, row = edits.number(4), 8
    _require(len(edits.data) == row + count * row_bytes)
    if edits.number(row + width, width, signed=True) == -1:  # shows nothing
        count, row = count - 1, row + row_bytes
    length, start = edits.number(row, width), edits.number(row + width, width, signed=True)
    movie_scale, track_scale = moov.child(b"mvhd").after_dates(), trak.child(b"mdia", b"mdhd").after_dates()
    _require(count == 1 and edits.number(row + 2 * width) == _NORMAL_RATE and movie_scale)
    end = start + length * track_scale // movie_scale
    _require(0 <= start <= int(samples.pts.min()) and end > int(samples.pts.max()))

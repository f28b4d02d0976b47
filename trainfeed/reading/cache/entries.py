"""Converts frames and indexes to and from cache entries. An entry is plain JSON and numbers, and is never executed.

A checksum shows only that an entry is as it was written. So every function that reads one raises ValueError unless its
parts agree with each other and with what was asked for, and does so before anything is allocated.
"""

import io
import itertools
import typing
from dataclasses import asdict, dataclass, fields, is_dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainfeed.settings import CacheFormat
from trainfeed.video.convert import Picture, Pixels
from trainfeed.video.index import Index, Ints, Packets, in_display_order, without_jumps
from trainfeed.video.track import MAX_FRAME_PIXELS

Entry = tuple[object, bytes | bytearray | memoryview]  # what goes into JSON, and the payload
Shape = tuple[int, int, int, int]  # frames, height, width, 3
R = TypeVar("R")

# Increase when an index entry gains a field or changes its meaning. It is in their keys only, so frames still hit.
INDEX_VERSION = 2
_JPEG_QUALITY = 95
_SLACK_BYTES = 4096  # for an entry's own fields, and for each JPEG's tables
_MAX_INDEX_BYTES = 256 << 20  # 2 days at 30 frames a second


@dataclass(frozen=True)
class RawFrames:
    """The JSON header of an entry of raw frames."""

    shape: list[int]
    lost_frames: int  # found while decoding


@dataclass(frozen=True)
class JpegFrames(RawFrames):
    """The JSON header of an entry of JPEG frames."""

    jpeg_ends: list[int]  # where each frame ends in the payload


@dataclass(frozen=True)
class StoredIndex:
    """The JSON header of an index entry."""

    duration: list[int]  # numerator and denominator
    fps: list[int]
    picture: Picture
    codec: str
    lost_frames: int
    hdr: str  # empty for none
    lengths: list[int]  # of the payload's arrays: the timestamps, and then any packet tables


def _require(holds: object) -> None:
    if not holds:
        raise ValueError("not a valid cache entry")


def _typed(kind: type[R], value: typing.Any) -> R:
    """Convert a JSON value to `kind`, which must have exactly its fields. Every number must be a count."""
    if is_dataclass(kind):
        _require(isinstance(value, dict) and value.keys() == {field.name for field in fields(kind)})
        return kind(**{name: _typed(hint, value[name]) for name, hint in typing.get_type_hints(kind).items()})
    _require(type(value) is (typing.get_origin(kind) or kind))
    if type(value) is list:
        for item in value:
            _typed(int, item)
    if type(value) is int:
        _require(0 <= value < 1 << 63)
    return typing.cast(R, value)


def max_frame_bytes(shape: Shape) -> int:
    """Return the largest valid size of an entry of frames. A JPEG of noise can be larger than its pixels."""
    count, height, width, channels = shape
    return _SLACK_BYTES + count * (_SLACK_BYTES + 4 * height * width * channels)


def from_frames(pixels: Pixels, form: CacheFormat, lost_frames: int) -> Entry:
    """Return the entry for decoded frames."""
    if form == "raw":
        return asdict(RawFrames(list(pixels.shape), lost_frames)), pixels.reshape(-1).data
    buffer, ends = io.BytesIO(), []
    for frame in pixels:
        Image.fromarray(frame).save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        ends.append(buffer.tell())
    return asdict(JpegFrames(list(pixels.shape), lost_frames, ends)), buffer.getvalue()


def frames_header(meta: object, form: CacheFormat, shape: Shape, expected_frames: int) -> RawFrames:
    """Validate and return the header of an entry of frames. The video should have `expected_frames` frames."""
    header = _typed(RawFrames if form == "raw" else JpegFrames, meta)
    _require(tuple(header.shape) == shape and header.lost_frames <= expected_frames)
    return header


def to_frames(header: RawFrames, payload: bytes | bytearray | memoryview) -> Pixels:
    """Return the pixels in an entry."""
    if not isinstance(header, JpegFrames):
        return np.frombuffer(payload, np.uint8).reshape(header.shape)
    count, height, width, _ = header.shape
    edges = [0, *header.jpeg_ends]
    _require(len(header.jpeg_ends) == count and edges == sorted(edges) and edges[-1] == len(payload))
    pixels = np.empty(header.shape, np.uint8)
    for frame, (start, end) in zip(pixels, itertools.pairwise(edges), strict=True):
        try:
            with Image.open(io.BytesIO(payload[start:end]), formats=["JPEG"]) as image:
                _require(image.size == (width, height) and image.mode == "RGB")
                image.load()
                frame[:] = image
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError("not a valid JPEG") from error
    return pixels


def max_index_bytes(video_bytes: int) -> int:
    """Return the largest valid size of an index entry. A frame takes at least 1 byte of video, and 6 numbers here."""
    return min(_SLACK_BYTES + 48 * video_bytes, _MAX_INDEX_BYTES)


def from_index(index: Index) -> Entry:
    """Return the entry for an index."""
    packets = index.packets
    tables = [] if packets is None else [packets.pts, packets.keys, packets.key_dts, packets.shown, packets.sizes]
    header = StoredIndex(
        duration=list(index.duration.as_integer_ratio()),
        fps=list(index.fps.as_integer_ratio()),
        picture=index.picture,
        codec=index.codec,
        lost_frames=int(index.lost_frames),
        hdr=index.hdr or "",
        lengths=[len(array) for array in (index.timestamps, *tables)],
    )
    arrays = [index.timestamps.astype("<f8"), *(table.astype("<i8") for table in tables)]
    return asdict(header), b"".join(array.tobytes() for array in arrays)


def to_index(meta: object, payload: bytes | bytearray | memoryview) -> Index:
    """Validate an entry and return its index."""
    header = _typed(StoredIndex, meta)
    _require(len(header.lengths) in (1, 6) and 8 * sum(header.lengths) == len(payload))
    _require(0 < header.picture.height * header.picture.width <= MAX_FRAME_PIXELS)
    _require(header.hdr in ("", "HLG", "PQ") and header.lost_frames < 1 << 31)
    first, *tables = np.split(np.frombuffer(bytes(payload), "<i8"), np.cumsum(header.lengths)[:-1])
    timestamps, duration, fps = first.view("<f8"), _fraction(header.duration), _fraction(header.fps)
    _require(len(timestamps) and timestamps[0] == 0 and np.all(timestamps[1:] > timestamps[:-1]))
    # An index keeps the video header's figures where they are within a frame or so of the frames' own.
    _require(abs(duration * fps - len(timestamps)) <= 2 and timestamps[-1] <= float(duration + 2 / fps))
    packets = Packets(*tables) if tables else None
    if packets is not None:
        _check_packets(packets, timestamps)
    hdr = header.hdr or None
    return Index(timestamps, duration, fps, header.picture, header.codec, packets, header.lost_frames, hdr)


def _fraction(ratio: list[int]) -> Fraction:
    _require(len(ratio) == 2 and all(ratio))
    return Fraction(ratio[0], ratio[1])


def _check_packets(packets: Packets, timestamps: NDArray[np.float64]) -> None:
    pts, keys, count = packets.pts, packets.keys, len(packets.pts)
    _require(len(keys) == len(packets.key_dts) > 0 and len(packets.sizes) in (0, count))
    _require(keys[0] == 0 and keys[-1] < count and np.all(keys[1:] > keys[:-1]))
    _require(len(packets.shown) == len(timestamps))
    hidden = np.flatnonzero(~np.isin(np.arange(count), packets.shown))  # setdiff1d is many times slower
    ordered = in_display_order(pts, keys, packets.key_dts, hidden)
    _require(ordered is not None and np.array_equal(ordered.shown, packets.shown))
    ticks = packets.shown_pts - packets.shown_pts[0]
    if not _are_proportional(ticks, timestamps):  # the times of a joined transport stream leave out its jumps
        unit = float(np.median(np.diff(timestamps) / np.diff(ticks)))
        _require(_are_proportional(without_jumps(ticks, unit), timestamps))


def _are_proportional(ticks: Ints, seconds: NDArray[np.float64]) -> bool:
    return np.allclose(ticks * seconds[-1], seconds * ticks[-1], rtol=1e-12, atol=0)

"""Finds which frames a player shows, and when: from the packets if they can be trusted, otherwise by decoding."""

import pickle
import zlib
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray

from trainfeed.video.convert import Picture
from trainfeed.video.track import Track, packet_check

Ints = NDArray[np.int64]
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # by transfer characteristic, as in ITU-T H.273
_FALLBACK_FPS = Fraction(25)  # FFmpeg's own, for streams that state no rate
_JUMP_S = 10  # FFmpeg takes a gap this much longer than a frame for a change of clock (-dts_delta_threshold)
_MAX_CACHE_BYTES = 64 << 20
_CACHE_ENTRY_BYTES = 500  # about what a key and its place in the dictionary take


@dataclass(frozen=True)
class Packets:
    """Lists a stream's packets in stored order, from its first key frame on."""

    pts: Ints
    keys: Ints  # positions of the key frames in `pts`
    key_dts: Ints
    shown: Ints  # position in `pts` of each shown frame, in display order
    sizes: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # in bytes; empty unless demuxed

    @property
    def shown_pts(self) -> Ints:
        """Return the `pts` of each shown frame, in display order."""
        return self.pts[self.shown]


@dataclass(frozen=True)
class Index:
    """Holds all that is known about a video before its frames are read. Its length is the number of frames shown."""

    timestamps: NDArray[np.float64]  # seconds from the first frame shown
    duration: Fraction  # seconds
    fps: Fraction
    picture: Picture
    codec: str
    packets: Packets | None  # None: seeking cannot be trusted, so decode in order
    lost_frames: int = 0  # frames that the file should hold, beyond those in `timestamps`
    hdr: str | None = None  # "HLG" or "PQ". Such frames are not tone-mapped

    def __len__(self) -> int:
        return len(self.timestamps)

    def positions(self, frames: Ints) -> list[float]:
        """Return numbers that give each frame's true time when they are divided by `fps`, as the processors do.

        At a constant frame rate they are the indices themselves, so the tokens equal stock's.
        """
        true = (self.timestamps[frames] * float(self.fps)).tolist()
        return [frame if abs(at - frame) < 0.5 else at for frame, at in zip(frames.tolist(), true, strict=True)]


@dataclass(frozen=True)
class Scan:
    """Holds what the packets, or the tables that list them, say without decoding."""

    packets: Packets
    last_length: int  # ticks for which the last frame is shown; 0 if unknown


def scan_packets(track: Track) -> Scan | None:
    """List the stream's packets by demuxing it. Return None if they may not match the frames."""
    codec = track.stream.codec_context
    holds_one_frame = packet_check(codec)
    # AVI stores no display times, so FFmpeg makes them up in stored order. An MPEG program stream times only some
    # frames, and after a seek FFmpeg gives those times to the wrong ones.
    container = track.container.format.name
    if holds_one_frame is None or container == "mpeg" or (container == "avi" and codec.has_b_frames):
        return None
    pts: list[int] = []
    keys, key_dts, hidden, sizes = [], [], [], []
    last_pts, last_length = None, 0
    for packet in track.packets():
        if not pts and not packet.is_keyframe:
            continue
        time = packet.pts
        if time is None or packet.is_corrupt or not holds_one_frame(packet):
            return None
        if packet.is_keyframe:
            if pts and _changes_parameters(packet):
                return None
            keys.append(len(pts))
            key_dts.append(time if packet.dts is None else packet.dts)
        if packet.is_discard:
            hidden.append(len(pts))
        elif last_pts is None or time > last_pts:
            last_pts, last_length = time, packet.duration or 0
        pts.append(time)
        sizes.append(packet.size)

    packets = in_display_order(_ints(pts), _ints(keys), _ints(key_dts), _ints(hidden))
    if track.errors or packets is None:
        return None
    return Scan(replace(packets, sizes=_ints(sizes)), last_length)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int64)


def in_display_order(pts: Ints, keys: Ints, key_dts: Ints, hidden: Ints) -> Packets | None:
    """Return the packets with their display order, or None if their times make seeking unsafe."""
    order = np.argsort(pts, kind="stable")
    shown = order[~np.isin(order, hidden)] if len(hidden) else order
    if not len(shown) or np.any(np.diff(pts[order]) == 0) or np.any(np.diff(pts[keys]) < 0):
        return None
    if pts[shown[0]] < pts[0]:  # these may predict from a GOP that was cut off
        return None
    return Packets(pts, keys, key_dts, shown)


def _changes_parameters(packet: av.Packet) -> bool:
    # Seeking past such a packet would decode what follows with the old parameters. PyAV 14 cannot tell.
    return hasattr(packet, "has_sidedata") and bool(packet.has_sidedata("new_extradata"))


def index_from_packets(track: Track, scan: Scan, first_frame: av.VideoFrame) -> Index:
    """Build the index from a scan of the packets and the decoded first frame."""
    stream, packets = track.stream, scan.packets
    return _index_at(stream, packets.shown_pts, stream.time_base, scan.last_length, Picture.of(first_frame), packets)


def index_by_decoding(track: Track) -> Index:
    """Build the index by decoding the whole stream. The track must be newly opened."""
    picture, pts = None, []
    for frame in track.frames():
        picture = picture or Picture.of(frame)
        pts.append(frame.pts)
    if picture is None:
        raise track.source.error("no frame of it can be decoded")
    stream = track.stream
    if None in pts or len(set(pts)) < len(pts):
        rate = stream.codec_context.framerate or stream.guessed_rate or _FALLBACK_FPS
        return _index_at(stream, np.arange(len(pts)), 1 / rate, 1, picture, None)
    if not _may_change_clock(stream):
        return _index_at(stream, np.sort(pts), stream.time_base, 0, picture, None)
    pieces = np.split(_ints(pts), np.flatnonzero(np.diff(pts) * float(stream.time_base) < -1) + 1)
    return _index_at(stream, np.concatenate([np.sort(piece) for piece in pieces]), stream.time_base, 0, picture, None)


def _may_change_clock(stream: av.VideoStream) -> bool:
    """Return whether files of this format can be joined end to end, like MPEG-TS, each piece with its own clock."""
    return bool(stream.container.format.flags & av.format.Flags.ts_discont.value)


def has_clock_jumps(stream: av.VideoStream, index: Index) -> bool:
    """Return whether the format allows clock changes and the index's times still go back or jump far ahead."""
    return _may_change_clock(stream) and bool(_clock_jumps(index.timestamps).any())


def _clock_jumps(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return, for each step from one frame's time to the next, whether it goes back or far ahead."""
    steps = np.diff(seconds)
    return (steps <= 0) | (steps > _JUMP_S + np.median(steps)) if len(steps) else np.zeros(0, np.bool_)


def without_jumps(ticks: Ints, unit: Fraction | float) -> Ints:
    """Put each piece right after the one before it, as a player does."""
    steps, jumps = np.diff(ticks), _clock_jumps(ticks.astype(np.float64) * float(unit))
    if not jumps.any() or jumps.all():
        return ticks
    steps[jumps] = np.median(steps[~jumps])
    return np.concatenate([[0], np.cumsum(steps)])


def _index_at(
    stream: av.VideoStream, pts: Ints, unit: Fraction, last_length: int, picture: Picture, packets: Packets | None
) -> Index:
    """Build the index of the frames shown at `pts`, which is in ticks of `unit` seconds."""
    ticks = without_jumps(pts - pts[0], unit) if _may_change_clock(stream) else pts - pts[0]
    rate = stream.average_rate or stream.guessed_rate or _FALLBACK_FPS
    if last_length <= 0:
        last_length = int(ticks[-1] - ticks[-2]) if len(ticks) > 1 else 0
    last_seconds = last_length * unit if last_length else 1 / rate
    duration = int(ticks[-1]) * unit + last_seconds

    # Where the header agrees with the frames, keep its exact figures: stock's sampling rules round on them.
    frame = duration / len(ticks)
    if abs(len(ticks) / rate - duration) < frame / 2:
        duration = len(ticks) / rate
    else:
        rate = 1 / frame
    if (stream.duration or 0) > 0 and abs(stream.duration * stream.time_base - duration) <= frame:
        duration = stream.duration * stream.time_base

    timestamps = ticks.astype(np.float64) * unit.numerator / unit.denominator
    timestamps.flags.writeable = False  # shared by every reader of the cached index
    codec = stream.codec_context
    hdr = _HDR_TRANSFERS.get(codec.color_trc)
    return Index(timestamps, duration, Fraction(rate), picture, codec.codec.canonical_name, packets, hdr=hdr)


class CompressedIndexCache:
    """Caches many indexes for counting tokens, since rows that use the same video can be far apart.

    Each is compressed (under 1 kB at a constant frame rate). The oldest is dropped when the cache is full.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, bytes] = OrderedDict()
        self._bytes = 0

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    def put(self, key: Hashable, index: Index) -> None:
        """Store an index without its packet sizes, which only decoding uses."""
        arrays = [index.timestamps.view(np.int64)]
        if packets := index.packets:
            arrays += [packets.pts, packets.keys, packets.key_dts, packets.shown]
        steps = np.diff(np.concatenate(arrays), prepend=0).tobytes()  # these repeat, and so compress well
        rest = index.duration, index.fps, index.picture, index.codec, None, index.lost_frames, index.hdr
        self._entries[key] = entry = zlib.compress(pickle.dumps((rest, list(map(len, arrays)), steps)), 1)
        self._bytes += len(entry) + _CACHE_ENTRY_BYTES
        while self._bytes > _MAX_CACHE_BYTES and self._entries:
            self._bytes -= len(self._entries.popitem(last=False)[1]) + _CACHE_ENTRY_BYTES

    def get(self, key: Hashable) -> Index | None:
        """Return the index that is stored under `key`, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        rest, lengths, steps = pickle.loads(zlib.decompress(entry))
        values = np.frombuffer(steps, np.int64).cumsum()
        values.flags.writeable = False
        times, *packets = np.split(values, np.cumsum(lengths)[:-1])
        return replace(Index(times.view(np.float64), *rest), packets=Packets(*packets) if packets else None)

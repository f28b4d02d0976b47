"""Decodes with PyAV, either a planned run of packets or the whole stream in order."""

import itertools
from collections.abc import Callable, Iterator

import av
import numpy as np

from trainfeed.video.codecs import can_skip_unreferenced
from trainfeed.video.frame_plan import PacketRange, plan_runs
from trainfeed.video.index import Packets
from trainfeed.video.track import Track

Sink = Callable[[int, av.VideoFrame], None]  # takes a frame's index and the decoded frame


class UnexpectedFrames(Exception):
    """Signals that the decoder's output differs from the index, so nothing decoded after a seek can be trusted."""


def decode_run(track: Track, packets: Packets, run: PacketRange, sink: Sink) -> None:
    """Give the run's wanted frames to `sink`, checking each packet and frame against the index."""
    expected = packets.pts[run.start : run.stop].tolist()
    missing = dict(run.wanted)
    stream = _packets_from(track, packets, run)
    codec = track.stream.codec_context
    skipping = can_skip_unreferenced(codec)
    errors = track.errors

    def take(frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            if frame.pts is None or (frame.pts >= expected[0] and frame.is_corrupt):
                raise UnexpectedFrames
            if frame.pts == expected[0] and not frame.key_frame:  # some containers flag every packet as a key
                raise UnexpectedFrames
            if frame.pts in missing:
                sink(missing.pop(frame.pts), frame)

    sizes = packets.sizes[run.start : run.stop].tolist()  # empty if the index came from an MP4's tables
    for position, (pts, packet) in enumerate(zip(expected, stream, strict=False)):
        if packet.pts != pts or (sizes and packet.size != sizes[position]):
            raise UnexpectedFrames
        if skipping:
            codec.skip_frame = "DEFAULT" if pts in missing else "NONREF"
        take(track.decode(packet))
    take(track.decode(None))
    codec.flush_buffers()
    if missing or track.errors > errors:
        raise UnexpectedFrames


def decode_first_frame(track: Track, packets: Packets) -> av.VideoFrame:
    """Return the first frame that a player shows."""
    decoded: list[av.VideoFrame] = []
    (run,) = plan_runs(packets, np.array([0]))
    decode_run(track, packets, run, lambda _, frame: decoded.append(frame))
    return decoded[0]


def _packets_from(track: Track, packets: Packets, run: PacketRange) -> Iterator[av.Packet]:
    """Return the packets from the run's key frame on. Seeks overshoot in many formats, so check and aim earlier."""
    key_pts = int(packets.pts[run.start])
    earlier = [int(packets.key_dts[key]) for key in (run.key, run.key - 1, run.key - 3) if key >= 0]
    for target in [key_pts, *earlier, None]:  # None: from the start of the file
        if target is None:
            track.reopen()
        else:
            try:
                track.container.seek(target, stream=track.stream)
            except av.FFmpegError:
                continue
        stream = track.packets()
        for packet in stream:
            if packet.pts == key_pts and packet.is_keyframe:
                return itertools.chain([packet], stream)
            if target is not None and packet.pts is not None and packet.pts > key_pts:
                break
    raise UnexpectedFrames


def decode_in_order(track: Track, packets: Packets | None, frames: set[int], sink: Sink) -> None:
    """Decode from the start as far as the last of `frames`. The track must be newly opened."""
    expected = None if packets is None else packets.shown_pts
    last = max(frames)
    for position, frame in enumerate(track.frames()):
        if expected is not None and np.int64(frame.pts or 0) != expected[position]:
            raise UnexpectedFrames
        if position in frames:
            sink(position, frame)
        if position == last:
            return
    raise UnexpectedFrames

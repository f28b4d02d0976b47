"""Reads and decodes the packets of one video stream, and says what can safely be assumed about its codec."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Literal

import av
import numpy as np
from av import VideoCodecContext
from av.container import InputContainer
from numpy.typing import NDArray

from trainfeed.video.sources.read_errors import memory_is_ample
from trainfeed.video.sources.source import Source

StreamChoice = Literal["best", "first"]
MAX_FRAME_PIXELS = 150_000_000  # 16K 360-degree video has 134 million
_COVER_ART = 0x400  # AV_DISPOSITION_ATTACHED_PIC
_ONE_FRAME_PER_PACKET = {"av1", "libdav1d", "libaom-av1", "vp9", "mpeg2video", "mjpeg", "prores", "gif"}
_EMPTY_MPEG4_FRAME_BYTES = 8
_VP8_SHOW_FRAME = 0x10


def moving_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the container's video streams, except cover art."""
    return [stream for stream in container.streams.video if not stream.disposition.value & _COVER_ART]


class Track:
    """Holds an open container, one of its video streams and its decoder. Close it before the process forks."""

    def __init__(self, source: Source, choice: StreamChoice, threads: int = 1, trust_header: bool = False) -> None:
        """Open the stream. See `Source.open` for `trust_header`."""
        self.source = source
        self.choice = choice
        self.threads = threads
        self.trusts_header = trust_header
        self.errors = 0  # packets that could not be demuxed or decoded, and frames that came out damaged
        self._container: InputContainer | None = None
        self._stream: av.VideoStream | None = None
        self._opened = ExitStack()
        self.reopen()

    @property
    def container(self) -> InputContainer:
        assert self._container is not None, "the track is closed"
        return self._container

    @property
    def stream(self) -> av.VideoStream:
        assert self._stream is not None, "the track is closed"
        return self._stream

    def reopen(self) -> None:
        """Go back to the first packet. Seeking there fails or overshoots in some formats."""
        self.close()
        self._container = self._opened.enter_context(self.source.open(self.trusts_header))
        try:
            self.source.check()
            self._stream = self._choose_stream()
        except BaseException:
            self.close()
            raise
        self.use_threads(self.threads)

    def _choose_stream(self) -> av.VideoStream:
        streams = self.container.streams
        moving = moving_streams(self.container)
        if not moving:
            raise self.source.error("it has no video stream")
        best = streams.best("video") if self.choice == "best" else None
        stream = next((each for each in moving if each == best), moving[0])
        if stream.codec_context is None:
            raise self.source.error("this build of PyAV has no decoder for its codec")
        width, height = stream.codec_context.width, stream.codec_context.height
        if width * height > MAX_FRAME_PIXELS:
            raise self.source.error(f"its {width} x {height} frames are over the limit of {MAX_FRAME_PIXELS:,} pixels")
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}  # frames can grow mid-stream
        return stream

    def use_threads(self, threads: int) -> None:
        """Set the decoder's threads. FFmpeg reads this once, at the first packet."""
        self.threads = threads
        self.stream.codec_context.thread_count = threads
        self.stream.codec_context.thread_type = "AUTO"

    def packets(self) -> Iterator[av.Packet]:
        """Yield packets from the current position until the end, or until the data is invalid."""
        try:
            for packet in self.container.demux(self.stream):
                self.source.check()
                if packet.size:
                    yield packet
        except av.error.InvalidDataError:
            self.errors += 1
        except MemoryError:
            if not memory_is_ample():
                raise
            self.errors += 1
        self.source.check()  # a failed read looks like the end

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode a packet, or drain the decoder when given None. Like a player, carry on past a bad packet."""
        codec = self.stream.codec_context
        try:
            return list(codec.decode(packet))
        except av.FFmpegError as error:
            no_threads = error.errno == errno.EAGAIN and not codec.is_open
            if no_threads or isinstance(error, MemoryError):  # the machine's fault, not the packet's
                raise
            self.errors += 1
            return []

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield every frame that decodes without damage. The track must be newly opened."""
        for frame in self._all_frames():
            if frame.is_corrupt:  # the decoder has made up some of it, or all
                self.errors += 1
            else:
                yield frame

    def _all_frames(self) -> Iterator[av.VideoFrame]:
        started = False
        for packet in self.packets():
            started = started or packet.is_keyframe
            if started:
                yield from self.decode(packet)
        yield from self.decode(None)

    def close(self) -> None:
        """Close the container and its file."""
        self._container = self._stream = None  # the decoder's threads end with its last reference
        self._opened.close()


def packet_check(codec: VideoCodecContext) -> Callable[[av.Packet], bool] | None:
    """Return a test that a packet holds one shown frame, or None if only decoding can tell."""
    if codec.name in ("h264", "hevc"):
        return _starts_with_complete_unit if _length_prefix(codec) == 4 else lambda _: True
    if codec.name == "vp8":
        return lambda packet: bool(memoryview(packet)[0] & _VP8_SHOW_FRAME)
    if codec.name == "mpeg4":
        return lambda packet: packet.size > _EMPTY_MPEG4_FRAME_BYTES
    return (lambda _: True) if codec.name in _ONE_FRAME_PER_PACKET else None


def units_are_valid(codec: VideoCodecContext, file: bytes, starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> bool:
    """Apply `packet_check` for H.264 and HEVC to all the packets in `file` at once. Other codecs pass."""
    if packet_check(codec) is not _starts_with_complete_unit:
        return True
    if starts[-1] + 4 > len(file):
        return False
    lengths = np.frombuffer(file, np.uint8)[starts[:, None] + np.arange(4)].view(">u4")[:, 0]
    return bool(np.all((lengths > 0) & (lengths <= sizes - 4)))


def can_skip_unreferenced(codec: VideoCodecContext) -> bool:
    """Return whether the standard guarantees that no frame is predicted from those that FFmpeg's NONREF mode skips."""
    if codec.name == "hevc":
        # "Non-reference" holds only within a temporal layer, and FFmpeg skips such frames in every layer.
        if codec.extradata is None or _length_prefix(codec) is None:
            return False
        temporal_layers = (codec.extradata[21] >> 3) & 7
        return bool(temporal_layers == 1)
    return bool(codec.name == "h264")


def _length_prefix(codec: VideoCodecContext) -> int | None:
    """Return the size of a NAL unit's length field, from the avcC or hvcC record, or None for start-code streams."""
    record = codec.extradata or b""
    position = 21 if codec.name == "hevc" else 4
    if len(record) <= position or record[0] != 1:
        return None
    return (record[position] & 3) + 1


def _starts_with_complete_unit(packet: av.Packet) -> bool:
    return bool(0 < int.from_bytes(memoryview(packet)[:4], "big") <= packet.size - 4)

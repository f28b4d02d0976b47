"""Says what can safely be assumed about each codec."""

from collections.abc import Callable

import numpy as np
from av import Packet, VideoCodecContext
from numpy.typing import NDArray

PacketCheck = Callable[[Packet], bool]

_ONE_FRAME_PER_PACKET = {"av1", "libdav1d", "libaom-av1", "vp9", "mpeg2video", "mjpeg", "prores", "gif"}
_EMPTY_MPEG4_FRAME_BYTES = 8
_VP8_SHOW_FRAME = 0x10


def packet_check(codec: VideoCodecContext) -> PacketCheck | None:
    """Return a test that a packet holds one shown frame, or None if only decoding can tell."""
    if codec.name in ("h264", "hevc"):
        return _starts_with_complete_unit if _length_prefix(codec) == 4 else _always
    if codec.name == "vp8":
        return _is_shown_vp8_frame
    if codec.name == "mpeg4":
        return _is_coded_mpeg4_frame
    return _always if codec.name in _ONE_FRAME_PER_PACKET else None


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


def _starts_with_complete_unit(packet: Packet) -> bool:
    return bool(0 < int.from_bytes(memoryview(packet)[:4], "big") <= packet.size - 4)


def _is_shown_vp8_frame(packet: Packet) -> bool:
    return bool(memoryview(packet)[0] & _VP8_SHOW_FRAME)


def _is_coded_mpeg4_frame(packet: Packet) -> bool:
    return bool(packet.size > _EMPTY_MPEG4_FRAME_BYTES)


def _always(packet: Packet) -> bool:
    return True

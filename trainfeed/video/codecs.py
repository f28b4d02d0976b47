"""What can safely be assumed about each codec."""

from collections.abc import Callable
from typing import Any

PacketCheck = Callable[[Any], bool]

_ONE_FRAME_PER_PACKET = {"av1", "libdav1d", "libaom-av1", "vp9", "mpeg2video", "mjpeg", "prores", "gif"}
_EMPTY_MPEG4_FRAME_BYTES = 8


def packet_check(codec: Any) -> PacketCheck | None:
    """Return a test that a packet holds one shown frame, or None if only decoding can tell."""
    if codec.name in ("h264", "hevc"):
        return _starts_with_whole_unit if _length_prefix(codec) == 4 else _always
    if codec.name == "vp8":
        return lambda packet: bool(memoryview(packet)[0] & 0x10)  # show_frame
    if codec.name == "mpeg4":
        return lambda packet: bool(packet.size > _EMPTY_MPEG4_FRAME_BYTES)
    return _always if codec.name in _ONE_FRAME_PER_PACKET else None


def can_skip_unreferenced(codec: Any) -> bool:
    """Whether the frames that FFmpeg's NONREF mode skips are, by the standard, never predicted from."""
    if codec.name == "hevc":
        # "Non-reference" holds only within a temporal layer, and FFmpeg skips such frames in every layer.
        return _length_prefix(codec) is not None and (codec.extradata[21] >> 3) & 7 == 1
    return bool(codec.name == "h264")


def _length_prefix(codec: Any) -> int | None:
    """The size of a unit's length field, from the avcC or hvcC record. None for start-code streams."""
    record = codec.extradata or b""
    position = 21 if codec.name == "hevc" else 4
    return (record[position] & 3) + 1 if len(record) > position and record[0] == 1 else None


def _starts_with_whole_unit(packet: Any) -> bool:
    return bool(0 < int.from_bytes(memoryview(packet)[:4], "big") <= packet.size - 4)


def _always(packet: Any) -> bool:
    return True

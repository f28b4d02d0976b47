"""Counts the frames that a video has lost, for example because its download stopped half way.

A header that lists more than the stream holds proves nothing: some writers guess the duration, and the sound can be
longer than the picture. So the header is used only once the file shows that it is damaged or cut short.
"""

import contextlib
import re
from fractions import Fraction

import av

from trainfeed.video.formats.mp4 import BadBox, Box, top_level
from trainfeed.video.index import Index
from trainfeed.video.sources.source import WatchedFile
from trainfeed.video.track import Track

_BLANK_TAIL_BYTES = 256
_MATROSKA_SEGMENT = 0x18538067
_DURATION_TAG = re.compile(r"(\d{1,6}):(\d\d):(\d\d(?:\.\d{1,9})?)")


def count_lost(track: Track, index: Index) -> int:
    """Return the number of frames that the complete file would show, minus those in `index`.

    This is exact for an untrimmed MP4 and at a constant frame rate, and otherwise an estimate. It is 0 if unknown.
    """
    container = track.container.format.name
    if track.source.fetched_by_ffmpeg and container in ("hls", "dash"):
        missing = _missing_from_playlist(track, index)
    elif container.startswith("mov,"):
        missing = _missing_from_mp4(track, index)
    elif container.startswith("matroska,"):
        missing = _missing_from_matroska(track, index)
    elif container == "avi":
        missing = _missing_from_avi(track, index)
    else:
        missing = track.stream.frames - len(index) if track.errors else 0
    return max(missing, track.errors)


def _frames_in(seconds: Fraction, track: Track, index: Index) -> int:
    # The stated rate is exact where it holds, but a variable-rate file states a nominal one.
    stated = track.stream.average_rate
    rate = stated if stated and abs(index.fps / stated - 1) < 0.25 else index.fps
    return round(seconds * rate)


def _container_seconds(track: Track) -> Fraction:
    return Fraction(track.container.duration or 0, av.time_base)


def _missing_from_playlist(track: Track, index: Index) -> int:
    missing = _frames_in(_container_seconds(track), track, index) - len(index)
    return missing if missing > index.fps else 0  # a playlist's lengths may be rounded to seconds


def _missing_from_mp4(track: Track, index: Index) -> int:
    stream = track.stream
    if stream.frames == len(index):
        return 0
    cut, fragments_seconds = False, Fraction(0)
    if not track.source.fetched_by_ffmpeg:
        with track.source.file() as file:
            cut, fragments_seconds = _inspect_mp4(file)
    if not cut and not track.errors:
        return 0
    # Not `stream.frames`, which counts frames that an edit list hides, and none of those in fragments.
    seconds = (stream.duration or 0) * (stream.time_base or Fraction(0))
    if cut:
        seconds = max(seconds, fragments_seconds)
    return round(seconds * (stream.average_rate or index.fps)) - len(index)


def _inspect_mp4(file: WatchedFile) -> tuple[bool, Fraction]:
    """Return whether the file was cut short, and the seconds that its header gives for all its fragments (or 0)."""
    size, seconds = file.size(), Fraction(0)
    end = 0
    with contextlib.suppress(BadBox):
        for box in top_level(file, size):
            if box.name in (b"mdat", b"moof"):
                end = max(end, box.end)
            elif box.name == b"sidx":
                end = max(end, box.end + _indexed_bytes(Box.read(file, box, size)))
            elif box.name == b"moov":
                seconds = _fragments_seconds(Box.read(file, box, size))
    return end > size or _ends_blank(file), seconds


def _indexed_bytes(sidx: Box) -> int:
    """Return how many bytes after a `sidx` box belong to the fragments that it lists."""
    width = sidx.time_bytes
    gap, count = sidx.number(12 + width, width), sidx.number(14 + 2 * width, 2)
    return gap + sum(sidx.number(16 + 2 * width + 12 * row) & 0x7FFFFFFF for row in range(count))


def _fragments_seconds(moov: Box) -> Fraction:
    if not moov.has(b"mvex") or not moov.child(b"mvex").has(b"mehd"):
        return Fraction(0)
    header, scale = moov.child(b"mvex", b"mehd"), moov.child(b"mvhd").after_dates()
    return Fraction(header.number(4, header.time_bytes), scale) if scale else Fraction(0)


def _missing_from_matroska(track: Track, index: Index) -> int:
    stream = track.stream
    tag = _DURATION_TAG.fullmatch(stream.metadata.get("DURATION", ""))
    end = int(tag[1]) * 3600 + int(tag[2]) * 60 + Fraction(tag[3]) if tag else _container_seconds(track)
    start = (stream.start_time or 0) * (stream.time_base or Fraction(0))
    missing = _frames_in(end - start, track, index) - len(index)
    if missing <= 0 or track.source.fetched_by_ffmpeg:
        return 0
    with track.source.file() as file:
        cut = _segment_end(file) > file.size() or _ends_blank(file)
    return missing if cut else 0


def _segment_end(file: WatchedFile) -> int:
    """Return where a Matroska file says that it ends (RFC 8794, section 6), or 0 if its writer did not know."""
    head = file.read_at(0, 1024)
    header_bytes, position = _element_size(head, 4)
    position += header_bytes or 0
    if int.from_bytes(head[position : position + 4], "big") != _MATROSKA_SEGMENT:
        return 0
    segment_bytes, position = _element_size(head, position + 4)
    return 0 if segment_bytes is None else position + segment_bytes


def _element_size(data: bytes, position: int) -> tuple[int | None, int]:
    """Return the size at `position` (None for "unknown") and the position after it. Leading zeros give its width."""
    width = 9 - int.from_bytes(data[position : position + 1], "big").bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[position : position + width], "big") & unknown
    return None if size == unknown else size, position + width


def _missing_from_avi(track: Track, index: Index) -> int:
    stream = track.stream
    # Not `stream.duration`, which FFmpeg scales down to what is left of the file.
    missing = _frames_in(stream.frames * (stream.time_base or Fraction(0)), track, index) - len(index)
    if missing <= 0 or track.source.fetched_by_ffmpeg:
        return 0
    with track.source.file() as file:
        stated = int.from_bytes(file.read_at(4, 4), "little")
        cut = (stated != 0xFFFFFFFF and stated + 8 > file.size()) or _ends_blank(file)
    return missing if cut or track.errors else 0


def _ends_blank(file: WatchedFile) -> bool:
    """Return whether the file ends in zeros. Some downloaders create the file at its full size and then fill it."""
    return file.read_at(file.size() - _BLANK_TAIL_BYTES, _BLANK_TAIL_BYTES) == bytes(_BLANK_TAIL_BYTES)

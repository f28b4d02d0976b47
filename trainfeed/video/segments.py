"""Indexes a span of a video as if it had been cut out losslessly. It does no I/O."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from trainfeed.video.index import Index
from trainfeed.video.sources.fragments import Span

_SLACK = Fraction(1, 10**6)  # seconds, so that a frame's time, printed and read back, still names that frame
_COARSEST_TICK = Fraction(1, 1000)  # seconds, as in Matroska and FLV


@dataclass(frozen=True)
class Segment:
    """Describes the frames that a name stands for: all of a video, or a span of it."""

    whole: Index
    index: Index  # of the segment alone: its frames and times count from 0
    first: int = 0  # the position of its first frame in `whole`

    @property
    def is_whole(self) -> bool:
        """Return whether the segment is the entire video."""
        return self.index is self.whole

    @property
    def times_in_whole(self) -> NDArray[np.float64]:
        """Return the times of the segment's frames, counted from the start of the entire video."""
        return self.whole.timestamps[self.first : self.first + len(self.index)]


def cut(whole: Index, span: Span | None) -> Segment:
    """Return the segment of the frames that begin in the span or, if none does, of the one shown throughout it.

    Raises ValueError, which gives the video's length, if the span starts at or after its end.
    """
    if span is None:
        return Segment(whole, whole)
    if span.start >= whole.duration:
        lost = f", and {whole.lost_frames:,} of its frames are lost" if whole.lost_frames else ""
        start, length = _seconds(span.start), _seconds(whole.duration)
        raise ValueError(f"the span starts at {start}, but the video is only {length} long{lost}")
    first = _frames_before(whole, span.start)
    stop = len(whole) if span.end is None else _frames_before(whole, span.end)
    if first == stop:
        first, stop = max(first - 1, 0), max(stop, 1)
    lost_frames = _lost_within(whole, span, stop - first)
    if (first, stop, lost_frames) == (0, len(whole), whole.lost_frames):
        return Segment(whole, whole)

    duration = _duration(whole, span, first, stop)
    packets = whole.packets and replace(whole.packets, shown=whole.packets.shown[first:stop])
    times, fps = _times_from_zero(whole, first, stop), (stop - first) / duration
    index = replace(whole, timestamps=times, duration=duration, fps=fps, packets=packets, lost_frames=lost_frames)
    return Segment(whole, index, first)


def _seconds(value: Fraction) -> str:
    return f"{float(value):.3f}".rstrip("0").rstrip(".") + " s"


def _frames_before(whole: Index, time: Fraction) -> int:
    return int(np.searchsorted(whole.timestamps, float(time - _SLACK)))


def _exact_time(whole: Index, frame: int) -> Fraction:
    """Return the fraction that a timestamp was rounded from. The frame after the last begins at the video's end."""
    if frame == len(whole):
        return whole.duration
    return Fraction(float(whole.timestamps[frame])).limit_denominator(10**6)


def _duration(whole: Index, span: Span, first: int, stop: int) -> Fraction:
    """Return the segment's duration as an exact fraction, because the frameworks' sampling rules round it."""
    start, last, end = (_exact_time(whole, frame) for frame in (first, stop - 1, stop))
    steady = (stop - first) / whole.fps
    if abs(end - start - steady) <= _COARSEST_TICK or end <= last:
        return steady
    if start < span.start - _SLACK:
        return min(end, span.end or end) - span.start
    if span.end is not None:
        # A picture that is held long past the span's end, as in a slide show, does not stretch the span.
        usual_length = last - _exact_time(whole, max(stop - 2, first))
        end = min(end, max(span.end, last + usual_length))
    return end - start if end > start else steady


def _times_from_zero(whole: Index, first: int, stop: int) -> NDArray[np.float64]:
    times = whole.timestamps[first:stop] - whole.timestamps[first]
    if whole.packets is not None and stop - first > 1:
        # From the ticks, as for a file: a prompt rounds these times, so their last bit can change a token.
        pts, shown = whole.packets.pts, whole.packets.shown
        tick = (Fraction(float(whole.timestamps[-1])) / int(pts[shown[-1]] - pts[shown[0]])).limit_denominator(2**31)
        times = (pts[shown[first:stop]] - pts[shown[first]]).astype(np.float64) * tick.numerator / tick.denominator
    elif np.allclose(times, whole.timestamps[: len(times)], rtol=0, atol=1e-9):  # a constant rate
        return whole.timestamps[: len(times)]
    times.flags.writeable = False
    return times


def _lost_within(whole: Index, span: Span, found: int) -> int:
    """Return how many of a damaged video's lost frames belong in the span. At a variable rate it is an estimate."""
    if not whole.lost_frames:
        return 0
    gaps = np.diff(whole.timestamps)
    usual = float(np.median(gaps)) if len(gaps) else float(1 / whole.fps)
    # Frames that are missing between others leave gaps. The rest are missing at the end.
    missing = np.maximum(np.round(gaps / usual) - 1, 0)
    if len(gaps):
        usual = float(gaps.sum() / (len(gaps) + missing.sum()))  # finer than any one gap, where ticks are coarse
    total = len(whole) + whole.lost_frames
    first = np.ceil(float(span.start - _SLACK) / usual)
    stop = total if span.end is None else min(np.ceil(float(span.end - _SLACK) / usual), total)
    return int(np.clip(stop - first - found, 0, whole.lost_frames))

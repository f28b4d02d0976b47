"""Cuts out the sound of a span as a WAV file, which a framework's own audio loader can read instead of the original."""

import io
import itertools
import wave
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer

from trainfeed.video.sources.fragments import Span
from trainfeed.video.sources.source import Source
from trainfeed.video.track import Track, moving_streams

_LEAD_S = 1  # decoded before the span: lossy codecs build each packet on the ones before
_SAMPLE_BYTES = 4


def measure_sound(source: Source) -> tuple[float, float]:
    """Return a file's duration and its sound's delay after the first frame, in seconds. No sound is a VideoError."""
    with source.open() as container:
        zero = _zero_time(source, container)
        return (container.duration or 0) / av.time_base, float(_start_time(container) - zero)


def cut_sound(source: Source, span: Span) -> io.BytesIO:
    """Return the span of the first audio stream as WAV, keeping rate and channels. No sound there is a VideoError."""
    with source.open() as container:
        zero = _zero_time(source, container)
        times = Span(zero + span.start, None if span.end is None else zero + span.end)  # on the file's clock
        if span.start > _LEAD_S and (sound := _after_seeking(source, container, times)):
            return sound
    with source.open() as container:
        sound = _as_wav(source, container.decode(audio=0), times)
        if sound is None:
            seconds = (container.duration or 0) / av.time_base
            raise source.error(f"it has no sound from {float(span.start):g} s on, and is {seconds:g} s long")
        return sound


def _zero_time(source: Source, container: InputContainer) -> Fraction:
    """Return the time that spans count from."""
    if not container.streams.audio:
        raise source.error("it has no sound")
    return _first_frame_time(source) if moving_streams(container) else _start_time(container)


def _start_time(container: InputContainer) -> Fraction:
    stream = container.streams.audio[0]
    return Fraction((stream.start_time or 0) * (stream.time_base or 0))


def _first_frame_time(source: Source) -> Fraction:
    """Return the time of the first decoded frame. The header can give the time of a frame that is never shown."""
    with closing(Track(source, "best")) as track:
        first = next(track.frames(), None)
        return Fraction(0) if first is None else Fraction((first.pts or 0) * track.stream.time_base)


def _after_seeking(source: Source, container: InputContainer, times: Span) -> io.BytesIO | None:
    """Seek and return the sound as WAV, or None if the seek did not land before `times`."""
    stream = container.streams.audio[0]
    tick = stream.time_base or Fraction(1, stream.rate)
    try:
        container.seek(int((times.start - _LEAD_S) / tick), stream=stream)
    except av.FFmpegError:
        return None
    frames = container.decode(stream)
    first = next(frames, None)
    if first is None or first.pts is None or first.pts * tick > times.start - Fraction(_LEAD_S, 2):
        return None
    return _as_wav(source, itertools.chain([first], frames), times)


def _as_wav(source: Source, frames: Iterator[av.AudioFrame], times: Span) -> io.BytesIO | None:
    """Return the samples within `times` as WAV, or None if there are none."""
    first = next(frames, None)
    if first is None:
        return None
    rate, channels = first.sample_rate, len(first.layout.channels)
    # Samples are counted from the first frame on, since most containers time the later ones only roughly.
    position = round((first.pts or 0) * (first.time_base or 0) * rate)
    begin, stop = round(times.start * rate), None if times.end is None else round(times.end * rate)
    resampler = av.AudioResampler("s32", first.layout, rate)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, _SAMPLE_BYTES, rate, 0, "NONE", ""))
        silence = max(min(position, position if stop is None else stop) - begin, 0)  # where the sound starts late
        file.writeframesraw(bytes(silence * channels * _SAMPLE_BYTES))
        for frame in itertools.chain([first], frames):
            source.check()
            for converted in resampler.resample(frame):
                samples = converted.to_ndarray().reshape(-1, channels)
                inside = samples[max(begin - position, 0) : None if stop is None else max(stop - position, 0)]
                file.writeframesraw(np.ascontiguousarray(inside).tobytes())
                position += len(samples)
            if stop is not None and position >= stop:
                break
        is_empty = not file.tell()
    source.check()  # a failed read looks like the end
    buffer.seek(0)
    return None if is_empty else buffer

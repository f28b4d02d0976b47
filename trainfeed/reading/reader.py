"""A video as the frameworks read it: under the run's settings, through the frame cache, and on the record."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from trainfeed.errors import VideoError
from trainfeed.reading import cache_entries, recording
from trainfeed.reading.frame_cache import FrameCache, key_of
from trainfeed.reading.recording import Read
from trainfeed.reading.stamps import BadFileError
from trainfeed.runtime.session import Session
from trainfeed.settings import VideoSettings
from trainfeed.video.convert import Pixels, Size
from trainfeed.video.frame_plan import cheapest_nearby, decoding_cost
from trainfeed.video.index import Index, Ints
from trainfeed.video.opened import DamagedVideoError, Video
from trainfeed.video.source import SourceLike
from trainfeed.video.track import StreamChoice

Locate = Callable[[str], SourceLike]

# Raise when a change to the reader alters counts, times or pixels: it is part of every cache key.
READER_VERSION = 1
_MAX_NAME = 4096


def display_name(value: str) -> str:
    """Base64 is a whole video, and no name for one."""
    inline = len(value) > _MAX_NAME or value.startswith("data:")
    return f"{value[:40]}... ({len(value):,} characters)" if inline else value


class Reader:
    """One session's way to videos. Every hook opens them through it."""

    def __init__(self, session: Session, settings: VideoSettings, locate: Locate | None) -> None:
        """`locate` turns the text in a row into a path, a URL or bytes. It runs under the timeout."""
        self.session = session
        self.settings = settings
        self.locate = locate
        self.cache = FrameCache(settings.cache_dir, settings.cache_gb * 1e9) if settings.cache_dir else None

    def open(self, source: SourceLike, stream: StreamChoice = "best") -> "RunVideo":
        if isinstance(source, str) and (failure := recording.current().failures.get(source)):
            raise failure
        return RunVideo(self, source, stream)


class RunVideo(Video):
    def __init__(self, reader: Reader, source: SourceLike, stream: StreamChoice) -> None:
        started = time.perf_counter()
        self._settings, self._cache, self._locate = reader.settings, reader.cache, reader.locate
        self._text = source if isinstance(source, str) else None
        name = None if self._text is None else display_name(self._text)
        reader.session.heartbeat.at_video(name)
        try:
            super().__init__(source, reader.settings.timeout, reader.session.decoder_threads(), stream, name)
        except VideoError as error:
            raise self._failure(error) from error.__cause__
        self._open_s = time.perf_counter() - started
        recording.current().durations[self.source.name] = float(self.index.duration)
        self._report_damage(self.index.lost_frames)

    def _failure(self, error: VideoError) -> VideoError:
        if error.fault == "file" and self.identity is not None:
            error = BadFileError.of(error, self.identity)
        if self._text is not None:
            recording.current().failures[self._text] = error
        return error

    def _report_damage(self, lost_frames: int) -> None:
        if lost_frames > 0:
            recording.current().damaged[self.source.name] = lost_frames

    def _find_index(self) -> Index:
        if self._locate is not None and self._text is not None:
            self.source.point_at(self._locate(self._text))
        return super()._find_index()

    def _build_index(self) -> Index:
        if self._cache is None or self.identity is None:
            return super()._build_index()
        key = key_of("index", READER_VERSION, self.identity, self._choice)
        if entry := self._cache.get(key):
            return cache_entries.to_index(*entry)
        index = super()._build_index()
        self._cache.put(key, *cache_entries.from_index(index))
        return index

    def sample(self, frames: Sequence[int] | Ints) -> Ints:
        """The frames to take, where the framework's rule asks for `frames`."""
        return self.choose(frames, self._settings.sampling)

    def frames(self, frames: Ints, size: Size | None = None) -> Pixels | None:
        """The pixels, or None while the recording's purpose needs only their shape."""
        index, record = self.index, recording.current()
        size = size or index.picture.size
        key = self._frames_key(frames, size)
        if key and record.shared is not None and key in record.shared:
            return record.shared[key]
        height, width = index.picture.size
        volume = len(frames) * size[0] * size[1] * 3
        read = Read(
            self.source.name, index.codec, float(index.duration), height, width, len(frames), volume, self._open_s
        )
        pixels = None
        if record.purpose == "fill" and key and self._cache and self._cache.has(key):
            read.cache_hit = True
        elif record.purpose != "count":
            started = time.perf_counter()
            pixels = self._cached_or_decoded(key, frames, size, read)
            read.resize_s = self.resize_s
            read.decode_s = max(time.perf_counter() - started - self.resize_s, 0.0)
            if key and record.shared is not None:
                record.shared[key] = pixels
        record.reads.append(read)
        return pixels if record.purpose == "train" else None

    def _frames_key(self, frames: Ints, size: Size) -> str | None:
        if self.identity is None:
            return None
        shape = frames.tolist(), size, self._settings.backend, self._settings.cache_format
        return key_of("frames", READER_VERSION, self.identity, self._choice, *shape)

    def _cached_or_decoded(self, key: str | None, frames: Ints, size: Size, read: Read) -> Pixels:
        cache = self._cache
        if cache and key and (entry := cache.get(key)):
            read.cache_hit = True
            self._report_damage(entry[0]["lost_frames"])
            return cache_entries.to_frames(*entry)
        if (packets := self.index.packets) is not None:
            read.fast_share = decoding_cost(packets, cheapest_nearby(packets, frames)) / decoding_cost(packets, frames)
        pixels, read.backend, lost_frames = self._decoded(frames, size)
        self._report_damage(lost_frames)
        if cache and key and self.source.identity() == self.identity:
            meta, payload = cache_entries.from_frames(pixels, self._settings.cache_format)
            cache.put(key, {**meta, "lost_frames": lost_frames}, payload)
            if self._settings.cache_format != "raw":  # a miss must give the pixels that a hit would
                pixels = cache_entries.to_frames(meta, payload)
        return pixels

    def _decoded(self, frames: Ints, size: Size) -> tuple[Pixels, str, int]:
        """The pixels, the backend that decoded them, and how many frames turned out to be lost."""
        promised = self.index
        try:
            try:
                return *self.read(frames, size, self._settings.backend), 0
            except DamagedVideoError:
                # Tokens were counted from the promised index, so each lost frame becomes the nearest readable one.
                self.reindex()
                times = self.index.timestamps
                nearest = np.searchsorted((times[:-1] + times[1:]) / 2, promised.timestamps[frames])
                return *self.read(nearest, size, "pyav"), max(len(promised) - len(times), self.index.lost_frames)
        except VideoError as error:
            raise self._failure(error) from error.__cause__
        finally:
            self.index = promised

"""A video as the frameworks read it: under the run's settings, through the frame cache, and on the record."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from trainfeed import journal, scratch
from trainfeed.errors import VideoError
from trainfeed.settings import VideoSettings
from trainfeed.video import entries
from trainfeed.video.cache import Cache, key_of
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
_MAX_KNOWN_BAD = 100_000
_known_bad: dict[str, str] = {}


def forget_bad_videos() -> None:
    _known_bad.clear()


def display_name(value: str) -> str:
    """Base64 is a whole video, and no name for one."""
    inline = len(value) > _MAX_NAME or value.startswith("data:")
    return f"{value[:40]}... ({len(value):,} characters)" if inline else value


class TrainingVideo(Video):
    def __init__(
        self, source: SourceLike, settings: VideoSettings, stream: StreamChoice, locate: Locate | None = None
    ) -> None:
        """`locate` turns the text in a row into a path, a URL or bytes. It runs under the timeout."""
        started = time.perf_counter()
        self._settings = settings
        self._cache = Cache(settings.cache_dir, settings.cache_gb * 1e9) if settings.cache_dir else None
        self._text = source if isinstance(source, str) else None
        self._locate = locate
        if self._text in _known_bad:  # a second timeout would cost as much as the first
            raise VideoError(_known_bad[self._text], self._text)
        name = None if self._text is None else display_name(self._text)
        scratch.doing(video=name)
        try:
            super().__init__(source, settings.timeout, None, stream, name)
        except VideoError as error:
            self._remember(error)
            raise
        self._open_s = time.perf_counter() - started
        journal.current().durations[self.source.name] = float(self.index.duration)
        self._report_damage(self.index.lost_frames)

    def _remember(self, error: VideoError) -> None:
        if self._text == error.source and self._text is not None and len(_known_bad) < _MAX_KNOWN_BAD:
            _known_bad[self._text] = str(error)

    def _report_damage(self, lost_frames: int) -> None:
        if lost_frames > 0:
            journal.current().damaged[self.source.name] = lost_frames

    def _find_index(self) -> Index:
        if self._locate is not None and self._text is not None:
            self.source.point_at(self._locate(self._text))
        return super()._find_index()

    def _build_index(self) -> Index:
        if self._cache is None or self.identity is None:
            return super()._build_index()
        key = key_of("index", READER_VERSION, self.identity, self._choice)
        if entry := self._cache.get(key):
            return entries.to_index(*entry)
        index = super()._build_index()
        self._cache.put(key, *entries.from_index(index))
        return index

    def sample(self, frames: Sequence[int] | Ints) -> Ints:
        return self.choose(frames, self._settings.sampling)

    def frames(self, frames: Ints, size: Size | None = None) -> Pixels | None:
        """The pixels, or None while the journal's purpose needs only their shape."""
        index, book, settings = self.index, journal.current(), self._settings
        size = size or index.picture.size
        shape = frames.tolist(), size, settings.backend, settings.cache_format
        key = key_of("frames", READER_VERSION, self.identity, self._choice, *shape) if self.identity else None
        if key and book.shared is not None and key in book.shared:
            shared: Pixels = book.shared[key]
            return shared
        volume = len(frames) * size[0] * size[1] * 3
        read = journal.Read(
            self.source.name, index.codec, float(index.duration), *index.picture.size, len(frames), volume, self._open_s
        )
        pixels = None
        if book.purpose == "fill" and key and self._cache and self._cache.has(key):
            read.cache_hit = True
        elif book.purpose != "count":
            started = time.perf_counter()
            pixels = self._cached_or_decoded(key, frames, size, read)
            read.resize_s = self.resize_s
            read.decode_s = max(time.perf_counter() - started - self.resize_s, 0.0)
            if key and book.shared is not None:
                book.shared[key] = pixels
        book.reads.append(read)
        return pixels if book.purpose == "train" else None

    def _cached_or_decoded(self, key: str | None, frames: Ints, size: Size, read: journal.Read) -> Pixels:
        cache = self._cache if key else None
        if cache and key and (entry := cache.get(key)):
            read.cache_hit = True
            self._report_damage(entry[0]["lost_frames"])
            return entries.to_frames(*entry)
        if (packets := self.index.packets) is not None:
            read.fast_share = decoding_cost(packets, cheapest_nearby(packets, frames)) / decoding_cost(packets, frames)
        pixels, read.backend, lost_frames = self._decoded(frames, size)
        self._report_damage(lost_frames)
        if cache and key and self.source.identity() == self.identity:
            meta, payload = entries.from_frames(pixels, self._settings.cache_format)
            cache.put(key, {**meta, "lost_frames": lost_frames}, payload)
            if self._settings.cache_format != "raw":  # a miss must give the pixels that a hit would
                pixels = entries.to_frames(meta, payload)
        return pixels

    def _decoded(self, frames: Ints, size: Size) -> tuple[Pixels, str, int]:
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
            self._remember(error)
            raise
        finally:
            self.index = promised

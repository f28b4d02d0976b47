"""Opens and reads videos for a run: with its settings, with retries, through the caches, and recording each read."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from trainfeed.errors import VideoError
from trainfeed.reading import recording
from trainfeed.reading.cache import entries
from trainfeed.reading.cache.entries import RawFrames, Shape
from trainfeed.reading.cache.frame_cache import FrameCache, Gather, gather_private, key_of
from trainfeed.reading.cache.shared_reads import RecentReads, WorkerCoordinator, first_or_after
from trainfeed.reading.recording import Read, Recording, TokenizedVideos, fingerprint
from trainfeed.reading.retries import BadFileError, Retries
from trainfeed.runtime.session import Session
from trainfeed.settings import VideoSettings
from trainfeed.video.convert import Pixels, Size
from trainfeed.video.formats import mp4
from trainfeed.video.formats.frame_folder import DEFAULT_FPS
from trainfeed.video.frame_plan import cheapest_nearby, decoding_cost
from trainfeed.video.index import Index, Ints, has_clock_jumps
from trainfeed.video.open_video import DamagedVideoError, Need, Video, forget_indexes
from trainfeed.video.sources import fragments, places
from trainfeed.video.sources.remote import Remote
from trainfeed.video.sources.source import Locate, SourceLike
from trainfeed.video.track import StreamChoice

T = TypeVar("T")

# Increase when a change to the reader alters counts, times or pixels: it is part of every cache key.
READER_VERSION = 1


def display_name(value: str) -> str:
    """Return a video's name for messages and logs. Base64 data is shortened, and a URL loses its secrets."""
    if places.is_url_or_reference(value):
        return places.shown(value)
    inline = len(value) > places.MAX_PATH or value.startswith("data:")
    return f"{value[:40]}... ({len(value):,} characters)" if inline else value


class Reader:
    """Opens videos for one session. Every hook goes through it."""

    def __init__(self, session: Session, settings: VideoSettings, retries: Retries, locate: Locate | None) -> None:
        """Create a reader. `locate` turns a row's text into a path, URL or bytes, at each try, within the timeout."""
        self.session = session
        self.settings = settings
        self.retries = retries
        self.locate = locate
        self.cache = FrameCache(settings.cache_dir, settings.cache_gb * 1e9) if settings.cache_dir else None
        self.recent: RecentReads[_Decoded] = RecentReads()
        self.coordinator = WorkerCoordinator(session)
        self.tokenized = TokenizedVideos()
        self.verifies = False  # whether to check zip members even where frames are only counted
        self.may_seek = True  # `verify` compares with a run that decodes each video from its start
        self.waits_for_cache = False  # whether to wait for any process that is adding the same frames to the cache
        self.on_read: Callable[[RunVideo, Ints, Pixels], None] | None = None  # for `show` and `verify`
        self.opened = self.opened_segments = 0  # how many videos this process has asked for

    def open(self, source: SourceLike, stream: StreamChoice = "best", default_fps: float = DEFAULT_FPS) -> "RunVideo":
        """Open a video. `default_fps` is the rate that the framework assumes for frames that come without one."""
        self.opened += 1
        self.opened_segments += isinstance(source, str) and bool(fragments.split(source)[1])
        if isinstance(source, str) and (failure := recording.current().failures.get(source)):
            raise failure
        return RunVideo(self, source, stream, default_fps)


@dataclass(frozen=True)
class _Decoded:
    pixels: Pixels
    backend: str | None  # None: from the frame cache
    lost_frames: int = 0  # found while decoding


class _VideoReplacedError(Exception):
    """Raised when a new index shows that the file is no longer the video whose frames were chosen."""


class RunVideo(Video):
    """An open video that adds a run's retries, caches, checks and recording to `Video`."""

    def __init__(self, reader: Reader, source: SourceLike, stream: StreamChoice, default_fps: float) -> None:
        started = time.perf_counter()
        self._reader, self._settings, self._cache = reader, reader.settings, reader.cache
        self.may_seek = reader.may_seek
        self.gather: Gather = gather_private  # like `allocate`, but for frames from the cache
        self._text = source if isinstance(source, str) else None
        name = None if self._text is None else display_name(self._text)
        reader.session.heartbeat.at_video(name)
        record, locate = recording.current(), None if self._text is None else reader.locate
        need = self._need_in(record)
        threads = reader.session.decoder_threads() if need == "frames" else 1
        super().__init__(source, reader.settings.timeout, threads, stream, name, locate, default_fps, need)
        self._open_s = time.perf_counter() - started
        self._match_tokens(record, reader.tokenized)
        record.durations[self.source.name] = float(self.index.duration)
        if self.index.hdr:
            record.hdr[self.source.name] = self.index.hdr

    def _need_in(self, record: Recording) -> Need:
        if record.purpose != "count":
            return "frames"
        # The frame cache keeps the index for decoding, and `fast` chooses frames by the key frames.
        uses_key_frames = record.fingerprints is None or self._cache is not None or self._settings.sampling == "fast"
        return "index" if uses_key_frames else "times"

    def _match_tokens(self, record: Recording, tokenized: TokenizedVideos) -> None:
        """While tokenizing, record what the tokens depend on. Later, raise if the video has changed in that respect."""
        if self._text is None:
            return
        now = fingerprint(self._text, self._choice, self.index, self._settings.sampling)
        if record.fingerprints is not None:
            record.fingerprints.add(now)
            if self.identity and isinstance(remote := self.source.data, Remote) and remote.url == remote.name:
                record.remote_sizes[self.source.name] = list(self.identity[1:])
        elif tokenized.has_changed(now):
            self.close()
            # Not a BadFileError: the same file is good once its row is tokenized again.
            raise self.source.error(
                "it has changed since its row was tokenized, so the tokens do not match its frames (restore the file, "
                "or tokenize again: delete the tokenized_path, or set overwrite_cache: true for one run)"
            )

    def _load_index(self) -> None:
        self._with_retries(super()._load_index)
        self._check_lost_frames(self.index.lost_frames)

    def _with_retries(self, work: Callable[[], T], before_retry: Callable[[], None] = lambda: None) -> T:
        """Call `work`, and retry after each transient error, until the deadline that all this video's reads share."""
        tries = 0

        def one_try() -> T:
            nonlocal tries
            tries += 1
            if tries > 1:
                self.start_over()
                before_retry()
            return work()

        try:
            return self._reader.retries.run(
                self.source.name,
                one_try,
                place=lambda: self.source.data,
                deadline=self.source.deadline,
                extend=lambda seconds: self.source.extend(seconds),  # each try has a new source
            )
        except VideoError as error:
            raise self._failure(error) from error.__cause__

    def _failure(self, error: VideoError) -> VideoError:
        if error.fault == "file" and self.identity is not None:
            error = BadFileError.of(error, self.identity)
        if self._text is not None:
            recording.current().failures[self._text] = error
        return error

    @property
    def _expected_frames(self) -> int:
        """The number of frames that the video should have, including lost ones."""
        return len(self.index) + self.index.lost_frames

    def _check_lost_frames(self, lost_frames: int) -> None:
        lost, limit = max(lost_frames, self.index.lost_frames), self._settings.max_lost_frames
        total = self._expected_frames
        share = lost / total
        if share > limit:
            cause = (
                f"{lost:,} of its {total:,} frames are lost, a share of {share:.3g}, and max_lost_frames is "
                f"{limit:g} (copy or download it again, or raise max_lost_frames to train on what is left)"
            )
            raise self._failure(self.source.error(cause))
        if lost:
            recording.current().damaged[self.source.name] = lost

    def _index_key(self) -> str:
        return key_of("index", READER_VERSION, entries.INDEX_VERSION, self.identity, self._choice)

    def _build_index(self) -> Index:
        if self._cache is None or self.identity is None:
            return super()._build_index()
        key, (_, video_bytes, _, _) = self._index_key(), self.identity
        max_bytes = entries.max_index_bytes(video_bytes)
        index = self._cache.load(key, entries.to_index, max_bytes, is_current=self._is_index_current)
        if index is None:
            index = super()._build_index()
            self._cache.put(key, *entries.from_index(index))
        return index

    def _is_index_current(self, index: Index) -> bool:
        """Return whether an earlier release's index is the one we would build. Without packets, that needs decoding."""
        track = self._open()
        return index.packets is not None and not has_clock_jumps(track.stream, index) and not mp4.why_unreadable(track)

    def sample(self, frames: Sequence[int] | Ints) -> Ints:
        """Return the frames to read under `video_sampling`, when the framework asks for `frames`."""
        return self.choose(frames, self._settings.sampling)

    def frames(self, frames: Ints, size: Size | None = None, will_write: bool = True) -> Pixels | None:
        """Return the pixels, or None if the current recording needs only their shape.

        Without `will_write`, the result may be the same array that other rows get, which saves a copy.
        """
        pixels = self._frames(frames, size)
        is_kept = self._reader.recent.is_sharing or recording.current().shared is not None
        if pixels is not None and self._reader.on_read:
            self._reader.on_read(self, frames, pixels)
        return pixels.copy() if pixels is not None and is_kept and will_write else pixels

    def _frames(self, frames: Ints, size: Size | None) -> Pixels | None:
        index, record = self.index, recording.current()
        size = size or index.picture.size
        content = None if record.purpose == "count" else self._identity_of(frames)
        key, shape = self._frames_key(content, frames, size), (len(frames), *size, 3)
        if key and record.shared is not None and key in record.shared:
            return record.shared[key]
        name, volume = self.source.name, len(frames) * size[0] * size[1] * 3
        read = Read(name, index.codec, float(index.duration), *index.picture.size, len(frames), volume, self._open_s)
        pixels = None
        if record.purpose == "fill" and key and self._is_cached_undamaged(key, shape):
            read.cache_hit = True
        elif record.purpose != "count":
            started = time.perf_counter()
            pixels = self._obtain(key, content, frames, size, read)
            read.resize_s = self.resize_s
            read.decode_s = max(time.perf_counter() - started - self.resize_s, 0.0)
            if key and record.shared is not None:
                record.shared[key] = pixels
        elif self._reader.verifies:
            self._with_retries(lambda: self.verify(frames))
        record.reads.append(read)
        return pixels if record.purpose == "train" else None

    def _obtain(self, key: str | None, content: object, frames: Ints, size: Size, read: Read) -> Pixels:
        """Return pixels from this process's last reads, the frame cache, a worker that decodes them, or the file."""
        decode = functools.partial(self._decode_and_store, key, content, frames, size, read)
        if key is None:
            return decode().pixels

        def fetch() -> _Decoded:
            with self._turn_to_fill(key):
                cached = self._cached(key, frames, (len(frames), *size, 3))
                read.cache_hit = cached is not None
                return cached or self._reader.coordinator.read_once(key, decode, self.source.seconds_left)

        found = self._reader.recent.share(key, read.frame_bytes, fetch)
        self._check_lost_frames(found.lost_frames)
        read.shared = not read.cache_hit and read.backend is None  # neither was set, so this call did no work
        read.cache_hit, read.backend = found.backend is None, found.backend
        return found.pixels

    def _turn_to_fill(self, key: str) -> contextlib.AbstractContextManager[None]:
        if self._cache is None or not self._reader.waits_for_cache or self._cache.has(key):
            return contextlib.nullcontext()
        # Half of the time stays for a read of our own, since the other process may fail or find the cache full.
        return first_or_after(self._cache.lock_path(key), (self.source.seconds_left or 0) / 2)

    def _identity_of(self, frames: Ints) -> object:
        """Return the identity of the files that these frames come from, or None if it is unknown."""
        if self.folder is None:
            return self.identity
        return self._with_retries(lambda: self._guarded(lambda: self._current_identity_of(frames)))

    def _current_identity_of(self, frames: Ints) -> object:
        return self.source.identity() if self.folder is None else self.folder.identities(frames + self.segment.first)

    def _frames_key(self, content: object, frames: Ints, size: Size) -> str | None:
        if content is None:
            return None
        shape = frames.tolist(), size, self._settings.backend, self._settings.cache_format
        span = () if self.segment.is_whole else (self.segment.first, self._expected_frames)
        return key_of("frames", READER_VERSION, content, self._choice, *shape, *span)

    def _frames_header(self, meta: object, shape: Shape) -> RawFrames:
        return entries.frames_header(meta, self._settings.cache_format, shape, self._expected_frames)

    def _is_cached_undamaged(self, key: str, shape: Shape) -> bool:
        """Return whether the cache has an entry with no lost frames. Its pixels are not read."""
        if self._cache is None:
            return False
        try:
            return not self._frames_header(self._cache.peek(key), shape).lost_frames
        except ValueError:
            return False

    def _cached(self, key: str, frames: Ints, shape: Shape) -> _Decoded | None:
        if self._cache is None:
            return None

        def parse(meta: object, payload: memoryview) -> _Decoded:
            header = self._frames_header(meta, shape)
            return _Decoded(entries.to_frames(header, payload), None, header.lost_frames)

        max_bytes = entries.max_frame_bytes(shape)
        return self._cache.load(key, parse, max_bytes, self.gather, lambda _: self.is_undamaged(frames))

    def _decode_and_store(self, key: str | None, content: object, frames: Ints, size: Size, read: Read) -> _Decoded:
        if (packets := self.index.packets) is not None:
            read.fast_share = decoding_cost(packets, cheapest_nearby(packets, frames)) / decoding_cost(packets, frames)
        self._cores = self._reader.coordinator.cores()
        try:
            with self._cores.using(self._threads) if self._cores else contextlib.nullcontext():
                decoded = self._with_retries(lambda: self._decoded(frames, size), before_retry=self._refresh_index)
        except _VideoReplacedError:
            raise self._failure(self.source.error("it changed while it was read", "passing")) from None
        self._check_lost_frames(decoded.lost_frames)
        read.backend = decoded.backend
        if self._cache is None or key is None:
            return decoded
        form = self._settings.cache_format
        meta, payload = entries.from_frames(decoded.pixels, form, decoded.lost_frames)
        with contextlib.suppress(OSError):
            if self._current_identity_of(frames) == content:
                self._cache.put(key, meta, payload)
        if form == "raw":
            return decoded
        # A miss must give the pixels that a hit would.
        return replace(decoded, pixels=entries.to_frames(self._frames_header(meta, (len(frames), *size, 3)), payload))

    def _refresh_index(self) -> None:
        """Index the file again, since it may have been replaced. If the index matches, all frames come from it."""
        original, current = self.segment, self._guarded(self._find_segment)
        is_same_size = current.index.picture.size == original.index.picture.size
        if not is_same_size or not np.array_equal(current.times_in_whole, original.times_in_whole):
            raise _VideoReplacedError
        self.segment = current

    def _discard_cached_index(self) -> None:
        """Drop the cached index and build it again, so that a stale index is not mistaken for a damaged file."""
        if self._cache is not None and self.identity is not None:
            self._cache.discard(self._index_key())
            forget_indexes()
            self.start_over()
            self._refresh_index()

    def _has_the_indexed_size(self) -> bool:
        codec = self._open().stream.codec_context
        return sorted((codec.height, codec.width)) == sorted(self.index.picture.size)

    def _decoded(self, frames: Ints, size: Size) -> _Decoded:
        if self._cache is not None and self.folder is None and not self._guarded(self._has_the_indexed_size):
            self._discard_cached_index()
        try:
            return _Decoded(*self.read(frames, size, self._settings.backend))
        except DamagedVideoError:
            self._discard_cached_index()
        original, expected_frames = self.segment, self._expected_frames
        try:
            # Tokens were counted from the first index, so each lost frame becomes the nearest readable one.
            self.reindex()
            times = self.segment.times_in_whole
            nearest = np.searchsorted((times[:-1] + times[1:]) / 2, original.times_in_whole[frames])
            lost_frames = max(expected_frames - len(times), self.index.lost_frames)
            return _Decoded(*self.read(nearest, size, "pyav"), min(lost_frames, expected_frames))
        finally:
            self.segment = original

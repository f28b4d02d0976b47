"""Provides `Video`, which uses one index both to count a video's frames and to decode them."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Literal, TypeVar

import av
import numpy as np

from trainfeed.errors import VideoError
from trainfeed.runtime import machine
from trainfeed.video import backends
from trainfeed.video.convert import Converter, Pixels, Size, resize
from trainfeed.video.decode import Cores, Decoders, Sink, UnexpectedFrames, decode_first_frame, decode_in_order
from trainfeed.video.formats import frame_folder, mp4
from trainfeed.video.formats.frame_folder import DEFAULT_FPS, FrameFolder
from trainfeed.video.formats.truncation import count_lost
from trainfeed.video.frame_plan import Sampling, cheapest_nearby, plan_runs, split_threads
from trainfeed.video.index import CompressedIndexCache, Index, Ints, index_by_decoding, index_from_packets, scan_packets
from trainfeed.video.segments import Segment, cut
from trainfeed.video.sources import fragments
from trainfeed.video.sources.source import Identity, Locate, Source, SourceLike, point_at_file
from trainfeed.video.sources.stored import Stored
from trainfeed.video.track import StreamChoice, Track, moving_streams

logger = logging.getLogger("trainfeed")
T = TypeVar("T")
V = TypeVar("V", bound="Video")
# What a caller needs. "frames": pixels. "index": only to count and choose frames. "times": that, without key frames.
Need = Literal["frames", "index", "times"]

MAX_READ_BYTES = 32 << 30
# Enough for a batch: preference pairs and token counting index the same file back to back.
_CACHED_INDEXES = 64
_PART_MISSING = "part of it did not arrive, or is damaged"
_indexes: dict[Hashable, Index] = {}
_compressed_indexes = CompressedIndexCache()


class DamagedVideoError(VideoError):
    """Signals that the decoded frames differ from those that the packets list."""


def forget_indexes() -> None:
    """Clear this process's caches of video indexes."""
    _indexes.clear()
    _compressed_indexes.clear()


class Video:
    """Indexes a video on creation, and then reads its frames. Use as a context manager.

    Args:
        source: A path, a URL, bytes or a binary file. A path may name a folder of frames, and a name may end in a
            fragment. Frames and times then count from the start of its span.
        timeout: Seconds from now for the index and every read together, or None for no limit.
        threads: How many threads decode, or None for this process's share of the cores.
        stream: Which of several video streams to take: the one that FFmpeg finds "best", or the "first".
        name: What messages call the video. By default its path or URL.
        locate: Turns a name, without its fragment, into the source to read. It runs under the timeout.
        default_fps: The rate of a folder whose name gives none.
        need: What the caller needs. The less it needs, the faster the video is indexed.

    Raises:
        VideoError: It cannot be indexed.
    """

    may_seek = True  # if False, every read decodes from the start of the video

    def __init__(
        self,
        source: SourceLike,
        timeout: float | None,
        threads: int | None,
        stream: StreamChoice,
        name: str | None = None,
        locate: Locate | None = None,
        default_fps: float = DEFAULT_FPS,
        need: Need = "frames",
    ) -> None:
        self.source = Source(source, timeout, name)
        self.identity: Identity | None = None  # of the file; a folder has none
        self.folder: FrameFolder | None = None
        self.fragment = fragments.Fragment()
        self._given, self._locate, self._default_fps = source, locate, default_fps
        self.resize_s = 0.0  # seconds spent on colours and resizing, by the thread that spent most
        self._threads = threads or machine.own_decoder_threads()
        self.allocate: Callable[[int], Pixels] = lambda size: np.empty(size, np.uint8)  # a buffer for the frames
        self._cores: Cores | None = None  # lends idle cores
        self._choice, self._need = stream, need
        self._track: Track | None = None
        self._first_frame: av.VideoFrame | None = None
        self._abandoned = False
        try:
            self._load_index()
        except BaseException:
            self.close()
            raise

    def _load_index(self) -> None:
        self.segment: Segment = self._guarded(self._find_segment)

    @property
    def index(self) -> Index:
        """Return the index of the span that the name gives, or of the whole video."""
        return self.segment.index

    def start_over(self) -> None:
        """Close the video and forget any failed read, so that it can be read again. The deadline stays."""
        self.close()
        self.source = self.source.renewed()

    def __enter__(self: V) -> V:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the container and end its decoder's threads."""
        if not self._abandoned:  # otherwise a thread still uses the container, and closes it when it returns
            self._release()

    def _release(self) -> None:
        track, self._track, self._first_frame = self._track, None, None
        if track is not None:
            track.close()

    def _guarded(self, work: Callable[[], T]) -> T:
        """Run `work` under the deadline, and raise its read errors as VideoError."""
        if self._abandoned:
            raise self.source.timed_out()
        return self.source.within_deadline(work, self._abandon, self._release)

    def _abandon(self) -> None:
        self._abandoned = True

    def _open(self) -> Track:
        if self._track is None:
            self._track = Track(self.source, self._choice)
        return self._track

    def _from_start(self, threads: int) -> Track:
        self._release()
        self._track = Track(self.source, self._choice, threads)
        return self._track

    def _find_segment(self) -> Segment:
        text = point_at_file(self.source, self._given, self._locate)
        self.identity, self.folder = None, FrameFolder.at(self.source)
        if self.folder is not None:
            with self.source.as_bad_request():
                self.fragment = fragments.parse(text)
                fps = self.fragment.fps or Fraction(str(self._default_fps))
                return self.folder.segment(self.source, fps, self.fragment.span)
        whole = self._find_index()  # first: if the file is missing, the text after its # may not be a fragment
        with self.source.as_bad_request():
            self.fragment = fragments.parse(text)
            if self.fragment.fps is not None:
                raise ValueError("#fps= gives the rate of a folder of frames, and this is a file (remove #fps=)")
            return cut(whole, self.fragment.span)

    def _find_index(self) -> Index:
        self.identity = self.source.identity()
        if self.identity is None:
            return self._build_index()
        key = self.identity, self._choice
        if index := _indexes.get(key) or _compressed_indexes.get((key, self._need)):
            return index
        index = self._build_index()
        if self._need != "frames":
            _compressed_indexes.put((key, self._need), index)
        if self._need != "times":
            _indexes[key] = index
            for stale in list(_indexes)[:-_CACHED_INDEXES]:
                _indexes.pop(stale, None)
        return index

    def _build_index(self) -> Index:
        index = self._index_quickly() if self._need != "frames" and self.identity is not None else None
        return index or self._index_from_packets(self._open(), self._threads) or self._index_by_decoding()

    def _index_quickly(self) -> Index | None:
        """Index an undamaged file by decoding one frame instead of two. Return None to ask for the usual way."""
        with (
            suppress(VideoError, av.FFmpegError),
            closing(Track(self.source, self._choice, trust_header=True)) as track,
        ):
            # Without decoding, FFmpeg may rank several streams otherwise, or guess another frame rate.
            if len(moving_streams(track.container)) == 1 and track.stream.average_rate:
                track.stream.codec_context.options["skip_loop_filter"] = "all"  # it changes only the pixels
                index = self._index_from_packets(track, 1, small_too=self._need == "times")
                self._first_frame = None
                return index
        return None

    def _index_from_packets(self, track: Track, threads: int, small_too: bool = False) -> Index | None:
        """Return the index, or None if the packets cannot be trusted. See `mp4.read_tables` for `small_too`."""
        scan = mp4.read_tables(track, small_too)
        if scan is None and (flaw := mp4.why_unreadable(track)):
            raise self.source.error(flaw)
        scan = scan or scan_packets(track)
        if scan is None:
            return None
        _, threads_each = split_threads(threads, len(scan.packets.keys))
        track.use_threads(threads_each)
        try:
            # Only a decoded frame tells the true size and rotation.
            self._first_frame = decode_first_frame(track, scan.packets)
        except UnexpectedFrames:
            return None
        return self._with_losses(track, index_from_packets(track, scan, self._first_frame))

    def _index_by_decoding(self) -> Index:
        # On one thread, because with more it varies which frames survive an error.
        track = self._from_start(1)
        return self._with_losses(track, index_by_decoding(track))

    def _with_losses(self, track: Track, index: Index) -> Index:
        """Add the number of lost frames to an index. This is the last check before the index is cached."""
        lost = count_lost(track, index)
        self.source.check()
        if lost and self.source.fetched_by_ffmpeg:
            raise self.source.error(_PART_MISSING, "passing")
        return replace(index, lost_frames=lost)

    def reindex(self) -> None:
        """After a DamagedVideoError, replace the index with what decoding shows."""
        whole = self._guarded(self._index_by_decoding)
        with self.source.as_bad_request():
            self.segment = cut(whole, self.fragment.span)

    def choose(self, frames: Sequence[int] | Ints, sampling: Sampling) -> Ints:
        """Return the frames to read in place of `frames`. Raise VideoError if one is out of range."""
        chosen = np.asarray(frames, np.int64)
        outside = chosen[(chosen < 0) | (chosen >= len(self.index))]
        if len(outside):
            raise self.source.error(f"frame {outside[0]} was asked for, but its frames are 0 to {len(self.index) - 1}")
        if sampling == "fast" and self.index.packets is not None and len(chosen):
            return cheapest_nearby(self.index.packets, chosen)
        return chosen

    def read(self, frames: Ints, size: Size | None, backend: backends.Backend) -> tuple[Pixels, str]:
        """Return the pixels, and the name of the backend that decoded them.

        Raises DamagedVideoError if the frames are not those of the index: `reindex`, choose again and read again.
        """
        size = size or self.index.picture.size
        height, width = size
        if len(frames) * height * width * 3 > MAX_READ_BYTES:
            raise self.source.error(
                f"{len(frames):,} frames of {width} x {height} are over the limit of {MAX_READ_BYTES >> 30} GiB "
                "for one read (ask for fewer or smaller frames)"
            )
        pixels = self.allocate(len(frames) * height * width * 3).reshape(len(frames), height, width, 3)
        slots: dict[int, list[int]] = {}  # where in `pixels` each frame of the whole video goes
        for slot, frame in enumerate((frames + self.segment.first).tolist()):
            slots.setdefault(frame, []).append(slot)

        def work() -> str:
            if self.folder is not None:
                self.folder.read(self.source, slots, size, pixels, self._threads)
                return frame_folder.BACKEND
            if isinstance(self.source.data, Stored):  # not while indexing, or tokenizing would read all the data
                self.source.data.verify()
            if backend not in ("auto", "pyav") and self._read_with(backend, slots, size, pixels):
                return backend
            self._read_with_pyav(slots, size, pixels)
            return "pyav"

        return pixels, self._guarded(work)

    def verify(self, frames: Ints) -> None:
        """Raise VideoError if a file that holds these frames fails its checksum, as a member of a zip can."""
        files = [self.folder.pictures[n] for n in frames + self.segment.first] if self.folder else [self.source.data]
        for file in files:
            if isinstance(file, Stored):
                self._guarded(file.verify)

    def is_undamaged(self, frames: Ints) -> bool:
        """Return whether `read` would find these frames and no damage. They are decoded, but not converted."""
        try:
            self.verify(frames)
            if self.folder is None:
                wanted = set((frames + self.segment.first).tolist())
                self._guarded(lambda: self._decode(wanted, lambda: lambda *_: None))
        except VideoError:
            self.start_over()
            return False
        return not self.segment.whole.lost_frames

    def _read_with(self, backend: str, slots: dict[int, list[int]], size: Size, pixels: Pixels) -> bool:
        track, whole, frames = self._open(), self.segment.whole, sorted(slots)
        if not backends.suits(backend, track, whole):
            return False
        decoded = backends.decode(backend, track, whole, frames, self._threads)
        if decoded is None:
            return False
        started = time.perf_counter()
        for frame, image in zip(frames, decoded, strict=True):
            pixels[slots[frame]] = resize(image, size)
        self.resize_s += time.perf_counter() - started
        return True

    def _read_with_pyav(self, slots: dict[int, list[int]], size: Size, pixels: Pixels) -> None:
        spent: list[float] = []  # seconds, by sink

        def new_sink() -> Sink:
            convert = Converter(self.index.picture, size)
            own = len(spent)
            spent.append(0.0)

            def sink(position: int, frame: av.VideoFrame) -> None:
                started = time.perf_counter()
                image = convert(frame)
                for slot in slots[position]:
                    pixels[slot] = image
                spent[own] += time.perf_counter() - started

            return sink

        wanted = set(slots)
        if 0 in wanted and self._first_frame is not None:
            sink = new_sink()
            sink(0, self._first_frame)
            wanted.remove(0)
        if wanted:
            self._decode(wanted, new_sink)
        self.resize_s += max(spent, default=0.0)

    def _decode(self, wanted: set[int], new_sink: Callable[[], Sink]) -> None:
        packets = self.segment.whole.packets
        if packets is not None and self.may_seek:
            try:
                runs = plan_runs(packets, np.array(list(wanted)))
                Decoders(self._open(), packets, runs, new_sink, self._cores).run(self._threads)
                return
            except UnexpectedFrames:
                logger.debug("Seeking in %r gave unexpected frames; decoding it in order.", self.source.name)
        healthy = packets is None and not self.segment.whole.lost_frames
        try:
            decode_in_order(self._from_start(self._threads if healthy else 1), packets, wanted, new_sink())
        except UnexpectedFrames:
            if self.source.fetched_by_ffmpeg:
                raise self.source.error(_PART_MISSING, "passing") from None
            error = self.source.error("it is damaged: some of its frames cannot be decoded")
            raise DamagedVideoError(str(error), error.source) from None

"""An open video: one index, which both counts its frames and decodes them."""

import logging
import os
import sys
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trainfeed.errors import VideoError
from trainfeed.settings import Backend, Sampling, VideoSettings
from trainfeed.video import backends
from trainfeed.video.convert import Converter, Pixels, Size, resize
from trainfeed.video.decode import Sink, UnexpectedFrames, decode_in_order, decode_run, decode_runs, split_threads
from trainfeed.video.index import Index, Ints, index_by_decoding, index_from_packets, scan_packets
from trainfeed.video.plan import cheapest_nearby, plan_runs
from trainfeed.video.source import Source, SourceLike
from trainfeed.video.tally import READS
from trainfeed.video.track import StreamChoice, Track

logger = logging.getLogger("trainfeed")

_MAX_DEFAULT_THREADS = 8
_MAX_LOST_SHARE = 0.05
# Enough for a batch: preference pairs and token counting index the same file back to back.
_CACHED_INDEXES = 64
_indexes: dict[Hashable, Index] = {}


class DamagedVideoError(VideoError):
    """Decoding showed other frames than the packets promised."""


def default_threads() -> int:
    """This process's share of the cores, among the node's ranks and their loader workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else 1)
    return max(1, min(cores // sharers, _MAX_DEFAULT_THREADS))


class Video:
    """Use as a context manager. The timeout runs from creation and covers the index and the read."""

    def __init__(
        self, source: SourceLike, timeout: float | None, threads: int | None, stream: StreamChoice, name: str | None
    ) -> None:
        self._started = time.perf_counter()
        self.source = Source(source, timeout, name)
        self._threads = threads or default_threads()
        self._choice = stream
        self._track: Track | None = None
        identity = self.source.identity
        index = _indexes.get((identity, stream))
        if index is None:
            try:
                with self.source.named_errors():
                    index = self._build_index()
            except BaseException:
                self.close()
                raise
            if identity is not None:
                _indexes[identity, stream] = index
                for stale in list(_indexes)[:-_CACHED_INDEXES]:
                    _indexes.pop(stale, None)
        self.index: Index = index

    @classmethod
    def for_training(
        cls, source: SourceLike, settings: VideoSettings, stream: StreamChoice, name: str | None = None
    ) -> "Video":
        """Refuse a badly damaged file: its row's text describes frames that are gone."""
        video = cls(source, settings.timeout, None, stream, name)
        lost, total = video.index.lost_frames, video.index.lost_frames + len(video.index)
        if lost > max(1, total * _MAX_LOST_SHARE):
            video.close()
            raise video.source.error(f"it is damaged or cut short: {lost} of its {total} frames cannot be decoded")
        return video

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._track is not None:
            self._track.close()
            self._track = None

    def _open(self) -> Track:
        self._track = self._track or Track(self.source, self._choice)
        return self._track

    def _from_start(self, threads: int) -> Track:
        self.close()
        self._track = Track(self.source, self._choice, threads)
        return self._track

    def _build_index(self) -> Index:
        track = self._open()
        scanned = scan_packets(track)
        if scanned is None:
            return self._index_by_decoding()
        packets, last_length = scanned
        # Only a decoded frame tells the true size and rotation.
        track.use_threads(split_threads(self._threads, len(packets.keys))[1])
        first: list[Any] = []
        try:
            (run,) = plan_runs(packets, np.array([0]))
            decode_run(track, packets, run, lambda _, frame: first.append(frame))
        except UnexpectedFrames:
            return self._index_by_decoding()
        return index_from_packets(track, packets, last_length, first[0])

    def _index_by_decoding(self) -> Index:
        # On one thread, because with more it varies which frames survive an error.
        index = index_by_decoding(self._from_start(1))
        if index.lost_frames:
            logger.warning("Video %r is damaged: %d frames are lost.", self.source.name, index.lost_frames)
        return index

    def reindex(self) -> None:
        """After a DamagedVideoError, replace the index with what decoding shows."""
        with self.source.named_errors():
            self.index = self._index_by_decoding()

    def choose(self, frames: Sequence[int] | Ints, sampling: Sampling) -> Ints:
        chosen = np.asarray(frames, np.int64)
        if sampling == "fast" and self.index.packets is not None:
            return cheapest_nearby(self.index.packets, chosen)
        return chosen

    def positions(self, frames: Ints) -> list[float]:
        """Numbers that give each frame's true time when divided by `index.fps`, as the processors do.

        At a constant frame rate they are the indices themselves, so the tokens equal stock's.
        """
        true = self.index.timestamps[frames] * float(self.index.fps)
        return [frame if abs(at - frame) < 0.5 else at for frame, at in zip(frames.tolist(), true.tolist(), strict=True)]

    def read(self, frames: Ints, size: Size | None, backend: Backend) -> tuple[Pixels, str]:
        """Return the pixels, and the name of the backend that decoded them."""
        size = size or self.index.picture.size
        pixels = np.empty((len(frames), *size, 3), np.uint8)
        slots: dict[int, list[int]] = {}
        for slot, frame in enumerate(frames.tolist()):
            slots.setdefault(frame, []).append(slot)
        with self.source.named_errors():
            if backend in ("auto", "pyav") or not self._read_with(backend, slots, size, pixels):
                backend = "pyav"
                self._read_with_pyav(slots, size, pixels)
        READS.videos += 1
        READS.seconds += time.perf_counter() - self._started
        return pixels, backend

    def _read_with(self, backend: str, slots: dict[int, list[int]], size: Size, pixels: Pixels) -> bool:
        track, frames = self._open(), sorted(slots)
        if not backends.suits(backend, track, self.index):
            return False
        decoded = backends.decode(backend, self.source, track.stream.index, self.index, frames, self._threads)
        if decoded is None:
            return False
        for frame, image in zip(frames, decoded, strict=True):
            pixels[slots[frame]] = resize(image, size)
        return True

    def _read_with_pyav(self, slots: dict[int, list[int]], size: Size, pixels: Pixels) -> None:
        def new_sink() -> Sink:
            convert = Converter(self.index.picture, size)

            def sink(position: int, frame: Any) -> None:
                image = convert(frame)
                for slot in slots[position]:
                    pixels[slot] = image

            return sink

        packets = self.index.packets
        if packets is not None:
            try:
                decode_runs(self._open(), packets, plan_runs(packets, np.array(list(slots))), self._threads, new_sink)
                return
            except UnexpectedFrames:
                logger.debug("Seeking in %r gave unexpected frames; decoding it in order.", self.source.name)
        healthy = packets is None and not self.index.lost_frames
        try:
            decode_in_order(self._from_start(self._threads if healthy else 1), packets, set(slots), new_sink())
        except UnexpectedFrames:
            error = self.source.error("it is damaged: some of its frames cannot be decoded")
            raise DamagedVideoError(*error.args) from None

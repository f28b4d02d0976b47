"""Decodes with PyAV: the whole stream in order, or planned runs of packets on several threads and idle cores."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import Protocol

import av
import numpy as np

from trainfeed.runtime.machine import MAX_DECODER_THREADS
from trainfeed.video.frame_plan import PacketRange, plan_runs, split_threads
from trainfeed.video.index import Packets
from trainfeed.video.track import Track, can_skip_unreferenced

Sink = Callable[[int, av.VideoFrame], None]  # takes a frame's index and the decoded frame
_WORTH_A_THREAD = 60  # in frames decoded. Another decoder must open the file again
_LONG_RUN = 300  # longer than the usual encoders' GOPs


class UnexpectedFrames(Exception):
    """Signals that the decoder's output differs from the index, so nothing decoded after a seek can be trusted."""


def decode_run(track: Track, packets: Packets, run: PacketRange, sink: Sink) -> None:
    """Give the run's wanted frames to `sink`, checking each packet and frame against the index."""
    expected = packets.pts[run.start : run.stop].tolist()
    missing = dict(run.wanted)
    stream = _packets_from(track, packets, run)
    codec = track.stream.codec_context
    skipping = can_skip_unreferenced(codec)
    errors = track.errors

    def take(frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            if frame.pts is None or (frame.pts >= expected[0] and frame.is_corrupt):
                raise UnexpectedFrames
            if frame.pts == expected[0] and not frame.key_frame:  # some containers flag every packet as a key
                raise UnexpectedFrames
            if frame.pts in missing:
                sink(missing.pop(frame.pts), frame)

    sizes = packets.sizes[run.start : run.stop].tolist()  # empty if the index came from an MP4's tables
    for position, (pts, packet) in enumerate(zip(expected, stream, strict=False)):
        if packet.pts != pts or (sizes and packet.size != sizes[position]):
            raise UnexpectedFrames
        if skipping:
            codec.skip_frame = "DEFAULT" if pts in missing else "NONREF"
        take(track.decode(packet))
    take(track.decode(None))
    codec.flush_buffers()
    if missing or track.errors > errors:
        raise UnexpectedFrames


def decode_first_frame(track: Track, packets: Packets) -> av.VideoFrame:
    """Return the first frame that a player shows."""
    decoded: list[av.VideoFrame] = []
    (run,) = plan_runs(packets, np.array([0]))
    decode_run(track, packets, run, lambda _, frame: decoded.append(frame))
    return decoded[0]


def _packets_from(track: Track, packets: Packets, run: PacketRange) -> Iterator[av.Packet]:
    """Return the packets from the run's key frame on. Seeks overshoot in many formats, so check and aim earlier."""
    key_pts = int(packets.pts[run.start])
    earlier = [int(packets.key_dts[key]) for key in (run.key, run.key - 1, run.key - 3) if key >= 0]
    for target in [key_pts, *earlier, None]:  # None: from the start of the file
        if target is None:
            track.reopen()
        else:
            try:
                track.container.seek(target, stream=track.stream)
            except av.FFmpegError:
                continue
        stream = track.packets()
        for packet in stream:
            if packet.pts == key_pts and packet.is_keyframe:
                return itertools.chain([packet], stream)
            if target is not None and packet.pts is not None and packet.pts > key_pts:
                break
    raise UnexpectedFrames


def decode_in_order(track: Track, packets: Packets | None, frames: set[int], sink: Sink) -> None:
    """Decode from the start as far as the last of `frames`. The track must be newly opened."""
    expected = None if packets is None else packets.shown_pts
    last = max(frames)
    for position, frame in enumerate(track.frames()):
        if expected is not None and np.int64(frame.pts or 0) != expected[position]:
            raise UnexpectedFrames
        if position in frames:
            sink(position, frame)
        if position == last:
            return
    raise UnexpectedFrames


class Cores(Protocol):
    """Tracks the use of the CPU cores that several readers share."""

    def balance(self) -> int:
        """Return the number of idle cores. A negative number means that so many must be given back."""

    def using(self, threads: int) -> AbstractContextManager[None]:
        """Count `threads` cores as busy inside the context."""


class Decoders:
    """Runs the decoders of one read. Each takes the next waiting run until none is left."""

    def __init__(
        self, track: Track, packets: Packets, runs: list[PacketRange], new_sink: Callable[[], Sink], cores: Cores | None
    ) -> None:
        self._track, self._packets, self._new_sink, self._cores = track, packets, new_sink, cores
        self._waiting = deque(runs)
        self._mean_cost = sum(run.cost for run in runs) / len(runs)
        self._others: list[Future[None]] = []

    def run(self, threads: int) -> None:
        """Decode the runs on the track and, given threads or idle cores, on further tracks of the same source."""
        cores, runs = self._cores, self._waiting
        if cores and len(runs) <= threads and max(run.cost for run in runs) > _LONG_RUN:
            # No run is left for a later thread, so FFmpeg gets the idle cores now, and keeps them.
            borrowed = max(min(cores.balance(), MAX_DECODER_THREADS - threads), 0)
            with cores.using(borrowed):
                self._run_on(threads + borrowed)
        else:
            self._run_on(threads)

    def _run_on(self, threads: int) -> None:
        decoders, threads_each = split_threads(threads, len(self._waiting))
        if self._track.threads != threads_each:
            self._track.threads = threads_each
            self._track.reopen()
        with ThreadPoolExecutor(max(decoders, MAX_DECODER_THREADS), "trainfeed-decode") as pool:
            self._others += [pool.submit(self._work_on_new_track, threads_each) for _ in range(decoders - 1)]
            try:
                self._work(self._track, before_run=lambda: self._borrow(pool))
                while self._others:
                    self._others.pop().result()
            finally:
                # A failed future's traceback would keep its decoder's threads alive, and a process forked then hangs.
                self._others.clear()

    def _work(
        self, track: Track, before_run: Callable[[], None] = lambda: None, must_stop: Callable[[], bool] = lambda: False
    ) -> None:
        sink = self._new_sink()
        try:
            while run := self._next():
                before_run()
                decode_run(track, self._packets, run, sink)
                if must_stop():
                    return
        except BaseException:
            self._waiting.clear()  # which stops the others
            raise

    def _next(self) -> PacketRange | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _work_on_new_track(self, threads: int, must_stop: Callable[[], bool] = lambda: False) -> None:
        with closing(Track(self._track.source, self._track.choice, threads)) as own:
            self._work(own, must_stop=must_stop)

    def _borrow(self, pool: ThreadPoolExecutor) -> None:
        """Start a decoder on each idle core, if there is enough work. It stops when its core must be given back."""
        cores = self._cores
        if cores is None:
            return

        def work(loan: ExitStack) -> None:
            with loan:
                self._work_on_new_track(1, must_stop=lambda: cores.balance() < 0)

        waiting, busy = len(self._waiting), sum(not other.done() for other in self._others)
        wanted = min(waiting, int(waiting * self._mean_cost / _WORTH_A_THREAD), MAX_DECODER_THREADS - 1) - busy
        for _ in range(min(wanted, cores.balance()) if wanted > 0 else 0):
            loan = ExitStack()
            loan.enter_context(cores.using(1))  # at once, before another reader counts the idle cores
            self._others.append(pool.submit(work, loan))

"""Shares a read's runs of packets among its decoder threads, and among the cores that other readers leave idle."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Protocol

from trainfeed.runtime.machine import MAX_DECODER_THREADS
from trainfeed.video.decode import Sink, decode_run
from trainfeed.video.frame_plan import PacketRange
from trainfeed.video.index import Packets
from trainfeed.video.track import Track

_WORTH_A_THREAD = 60  # in frames decoded. Another decoder must open the file again
_LONG_RUN = 300  # longer than the usual encoders' GOPs


class Cores(Protocol):
    """Tracks the use of the CPU cores that several readers share."""

    def balance(self) -> int:
        """Return the number of idle cores. A negative number means that so many must be given back."""

    def using(self, threads: int) -> AbstractContextManager[None]:
        """Count `threads` cores as busy inside the context."""


def split_threads(threads: int, runs: int) -> tuple[int, int]:
    """Return the number of decoders and the threads of each. Whole GOPs in parallel scale best."""
    decoders = min(threads, runs)
    return decoders, threads // decoders


def decode_runs(
    track: Track,
    packets: Packets,
    runs: list[PacketRange],
    threads: int,
    new_sink: Callable[[], Sink],
    cores: Cores | None = None,
) -> None:
    """Decode `runs` on `track` and, given threads or idle `cores`, on further tracks of the same source."""
    with ExitStack() as stack:
        if cores and len(runs) <= threads and max(run.cost for run in runs) > _LONG_RUN:
            # No run is left for a later thread, so FFmpeg gets the idle cores now, and keeps them.
            borrowed = max(min(cores.balance(), MAX_DECODER_THREADS - threads), 0)
            stack.enter_context(cores.using(borrowed))
            threads += borrowed
        _Decoders(track, packets, runs, new_sink, cores).run(threads)


class _Decoders:
    """Runs the decoders of one read. Each takes the next waiting run until none is left."""

    def __init__(
        self, track: Track, packets: Packets, runs: list[PacketRange], new_sink: Callable[[], Sink], cores: Cores | None
    ) -> None:
        self._track, self._packets, self._new_sink, self._cores = track, packets, new_sink, cores
        self._waiting = deque(runs)
        self._mean_cost = sum(run.cost for run in runs) / len(runs)
        self._others: list[Future[None]] = []

    def run(self, threads: int) -> None:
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
        with contextlib.suppress(IndexError):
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

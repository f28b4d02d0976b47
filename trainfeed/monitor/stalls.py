"""Says what a rank and its workers are doing when no step ends for far longer than usual."""

import os
import statistics
import threading
import time
from collections import deque
from dataclasses import dataclass

import psutil

from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.spans import Spans
from trainfeed.runtime import console
from trainfeed.runtime.heartbeat import Activity, Heartbeat

FIRST_STEP_S = 600.0  # kernels compile and workers start
LEAST_S = 60.0
TIMES_USUAL = 10
POLL_S = 5.0


@dataclass
class Computing:
    """A step whose batches this rank has. Its spans tell how far the rank has got."""

    step: int
    tags: list[BatchMetadata]
    spans: Spans


class Watchdog:
    """One on every rank, and it uses no collective: a stalled rank would not answer."""

    def __init__(self, rank: int, heartbeat: Heartbeat) -> None:
        self.doing: str | Computing = "starting"
        self.batch_collator: FaultTolerantCollator | None = None  # it can name the rows of a training sample
        self._heartbeat = heartbeat
        self._rank = rank
        self._recent: deque[float] = deque(maxlen=25)
        self._moved_at = time.monotonic()
        self._patience = FIRST_STEP_S
        self._stopped = threading.Event()

    def moved(self, step_s: float | None = None) -> None:
        if step_s is not None:
            self._recent.append(step_s)
        self._moved_at = time.monotonic()
        if self._recent:
            self._patience = max(LEAST_S, TIMES_USUAL * statistics.median_low(self._recent))

    def start(self) -> None:
        threading.Thread(target=self._run, name="trainfeed-stalls", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(POLL_S):
            stalled = time.monotonic() - self._moved_at
            if stalled > self._patience:
                self._patience = 2 * stalled
                self._tell(stalled)

    @console.never_fatal
    def _tell(self, stalled: float) -> None:
        lines = [f"No step has ended for {console.seconds(stalled)}. Rank {self._rank} is {self._place()}."]
        for activity in self._heartbeat.activities():
            is_worker = activity.pid != os.getpid()
            if psutil.pid_exists(activity.pid) and (is_worker or activity.samples):
                who = f"worker {activity.pid}" if is_worker else "its main process"
                lines.append(f"  rank {self._rank}, {who}: {self._describe(activity)}")
        console.say(*lines, every_rank=True)

    def _place(self) -> str:
        doing = self.doing
        if isinstance(doing, str):
            return doing
        batches, batch = len(doing.tags), max(doing.spans.batch, 1)
        place = f"computing step {doing.step:,}, batch {batch} of {batches}, {doing.spans.place(batches)}"
        if batch > batches:
            return place
        tag = doing.tags[batch - 1]
        if tag.indices and self.batch_collator:
            return f"{place}: {self.batch_collator.describe(tag.indices)}"
        if tag.zero_loss:
            return f"{place}: fillers alone"
        return place

    def _describe(self, activity: Activity) -> str:
        if not activity.samples:
            return f"reading video {activity.video!r}" if activity.video else "idle"
        rows = "a batch for evaluation"
        if self.batch_collator and not activity.evaluating:
            rows = self.batch_collator.describe(activity.samples)
        video = f", video {activity.video!r}" if activity.video else ""
        return f"{rows}{video}, for {console.seconds(time.time() - activity.since)}"

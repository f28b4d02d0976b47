"""Reports what a rank and its workers are doing when no step ends for far longer than usual."""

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
    """A step whose batches this rank has fetched. Its spans show how far the rank has got."""

    step: int
    metadata: list[BatchMetadata]
    spans: Spans


class Watchdog:
    """Reports a stall from a background thread. Each rank has its own, since a stalled rank answers no collective."""

    def __init__(self, rank: int, heartbeat: Heartbeat) -> None:
        self.activity: str | Computing = "starting"
        self.collator: FaultTolerantCollator | None = None  # it can name the rows of a training sample
        self._heartbeat = heartbeat
        self._rank = rank
        self._recent: deque[float] = deque(maxlen=25)
        self._moved_at = time.monotonic()
        self._timeout_s = FIRST_STEP_S
        self._stopped = threading.Event()

    def record_progress(self, step_s: float | None = None) -> None:
        """Record that the run made progress. `step_s` is a step's duration, from which the timeout is set."""
        if step_s is not None:
            self._recent.append(step_s)
        self._moved_at = time.monotonic()
        if self._recent:
            self._timeout_s = max(LEAST_S, TIMES_USUAL * statistics.median_low(self._recent))

    def start(self) -> None:
        """Start watching."""
        threading.Thread(target=self._run, name="trainfeed-stalls", daemon=True).start()

    def stop(self) -> None:
        """Stop watching."""
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(POLL_S):
            stalled = time.monotonic() - self._moved_at
            if stalled > self._timeout_s:
                self._timeout_s = 2 * stalled
                self._report(stalled)

    @console.never_fatal
    def _report(self, stalled: float) -> None:
        lines = [f"No step has ended for {console.seconds(stalled)}. Rank {self._rank} is {self._place()}."]
        for activity in self._heartbeat.activities():
            is_worker = activity.pid != os.getpid()
            if psutil.pid_exists(activity.pid) and (is_worker or activity.samples):
                who = f"worker {activity.pid}" if is_worker else "its main process"
                lines.append(f"  rank {self._rank}, {who}: {self._describe(activity)}")
        console.say(*lines, every_rank=True)

    def _place(self) -> str:
        activity = self.activity
        if isinstance(activity, str):
            return activity
        batches, batch = len(activity.metadata), max(activity.spans.batch, 1)
        place = f"computing step {activity.step:,}, batch {batch} of {batches}, {activity.spans.place(batches)}"
        if batch > batches:
            return place
        current = activity.metadata[batch - 1]
        if current.indices and self.collator:
            return f"{place}: {self.collator.describe(current.indices)}"
        return f"{place}: only fillers" if current.zero_loss else place

    def _describe(self, activity: Activity) -> str:
        if not activity.samples:
            return f"reading video {activity.video!r}" if activity.video else "idle"
        rows = "a batch for evaluation"
        if self.collator and not activity.evaluating:
            rows = self.collator.describe(activity.samples)
        video = f", video {activity.video!r}" if activity.video else ""
        return f"{rows}{video}, for {console.seconds(time.time() - activity.since)}"

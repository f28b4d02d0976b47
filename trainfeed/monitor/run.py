"""Watches one training loop, whichever framework runs it, and keeps its files up to date."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainfeed import console, machine, ranks, store
from trainfeed.console import never_fatal
from trainfeed.monitor import facts, phases, report, resources, summary
from trainfeed.monitor.clock import StepClock
from trainfeed.monitor.digest import Digest
from trainfeed.monitor.spans import Spans, device_module
from trainfeed.monitor.stalls import Watchdog
from trainfeed.schedule.window import Window
from trainfeed.settings import Settings
from trainfeed.store import Log, Record

EARLY_STEPS, EARLY_S = 10, 30.0  # the early verdict waits for both
_VISION_STEPS, _VISION_EVERY = range(2, 5), 500
_SHOWN_FINDINGS = 3
_MAX_ERROR = 2000


class Monitor:
    """Every rank has one. Only rank 0 writes."""

    def __init__(self, folder: Path, settings: Settings, device: Any) -> None:
        self.is_timing = settings.timing
        self.clock = StepClock()
        self.spans = Spans(device_module(device) if settings.timing else None)
        self.watchdog = Watchdog(ranks.rank())
        self._folder, self._settings, self._device = folder, settings, device
        self._writes = ranks.rank() == 0
        self._steps, self._videos, self._resources = (
            Log(folder / f"{n}.jsonl") for n in ("steps", "videos", "resources")
        )
        self._digest = Digest(folder)
        self._sampler: resources.Sampler | None = None
        self._run: Record = {}
        self._step = 0  # the one under way
        self._taken = 0
        self._began = time.monotonic()
        self._gave_early_verdict = False

    @never_fatal
    def begin(self, step: int, earlier: Path | None, about: Callable[[], Record]) -> None:
        """`about` gives the framework, plan, loader, model and options."""
        self._step = step + 1
        if self.is_timing:
            self.watchdog.start()
        if self._writes:
            for log in (self._steps, self._videos, self._resources):
                log.restart(step, earlier)
            if self.is_timing:
                self._sampler = resources.Sampler(
                    self._resources, lambda: self._step, resources.gpu_sources(self._device)
                )
                self._sampler.start()
            self._run = {"status": "running", "settings": self._settings.as_dict(), "versions": facts.versions()}
            self._run["machine"] = {"ranks": ranks.world(), "cores_per_rank": machine.cores_per_rank()}
            self._run.update(about(), phases=phases.take())
            store.write(self._folder / summary.RUN_FILE, self._run)
        self.clock, self._began = StepClock(), time.monotonic()

    def begin_fetch(self) -> None:
        self._close_step()
        self.watchdog.doing = "waiting for its own data"
        self.clock.begin_fetch()

    @never_fatal
    def end_fetch(self, window: Window, model: Any = None, is_interleaved: bool = False) -> None:
        """With a model, its vision tower is timed on a few steps."""
        if not self.is_timing:
            return
        self.clock.end_fetch(window.waits, window.totals, is_interleaved)
        self.watchdog.doing = "computing"
        if window.reads:
            rounded = (
                {k: round(v, 5) if isinstance(v, float) else v for k, v in vars(read).items()} for read in window.reads
            )
            self._videos.append({"step": self._step, **read} for read in rounded)
        if model is not None and self._writes and self._taken % _VISION_EVERY in _VISION_STEPS:
            self.spans.watch_vision(model)

    def end_step(self, step: int, epoch: float | None) -> None:
        """A collective."""
        self.spans.stop("optimizer")
        spans = self.spans.take()
        self._step, self._taken = step + 1, self._taken + 1
        if self.is_timing:
            (forwards,) = ranks.numbers([spans["forward"]], self._device)
            self._record(step, epoch, spans, forwards)

    @never_fatal
    def _record(self, step: int, epoch: float | None, spans: dict[str, float], forwards: list[float]) -> None:
        parts = {"forward_s": spans["forward"], "backward_s": max(spans["passes"] - spans["forward"], 0.0)}
        parts.update(
            optimizer_s=spans["optimizer"], **({"vision_forward_s": spans["vision"]} if "vision" in spans else {})
        )
        self.clock.end_step(step, epoch, parts, forwards)
        self.watchdog.doing = "logging"
        assert self.clock.line is not None
        self.watchdog.moved(self.clock.line["data_wait_s"] + self.clock.line["compute_s"])

    @contextmanager
    def pause(self, part: str, doing: str) -> Iterator[None]:
        """Time a save or an evaluation, as part of the step's other time."""
        started, self.watchdog.doing = time.perf_counter(), doing
        try:
            yield
        finally:
            self.clock.add_other(part, time.perf_counter() - started)
            self.watchdog.moved()

    @never_fatal
    def _close_step(self) -> None:
        line = self.clock.close()
        if line is None or not self._writes:
            return
        self._steps.append([line])
        if not self._gave_early_verdict and self._taken >= EARLY_STEPS and time.monotonic() - self._began >= EARLY_S:
            self._gave_early_verdict = True
            self._tell(f"After {self._taken} steps", self._write_report())

    def _write_report(self) -> Record:
        written = summary.summarize(self._run, self._digest.update())
        report.write(self._folder, written)
        return written

    def _tell(self, when: str, written: Record) -> None:
        verdict, *details = summary.describe(written, _SHOWN_FINDINGS)
        lines = [f"{when}: {verdict}", *details] if self.is_timing else []
        console.say(*lines, f"Report: {str(self._folder / report.PAGE)!r}")

    @never_fatal
    def saved(self) -> None:
        self._close_step()  # a run resumed from this save keeps the lines up to it
        if self._writes:
            self._write_report()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the loop, however it ends."""
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    @never_fatal
    def _end(self, error: BaseException | None) -> None:
        self.watchdog.stop()
        if self._sampler:
            self._sampler.stop()
        self._gave_early_verdict = True
        self._close_step()
        if self._writes and self._run:
            self._run["status"] = "failed" if error else "finished"
            self._run.update({"error": f"{type(error).__name__}: {error}"[:_MAX_ERROR]} if error else {})
            store.write(self._folder / summary.RUN_FILE, self._run)
            written = self._write_report()
            if not error:
                self._tell("Verdict", written)

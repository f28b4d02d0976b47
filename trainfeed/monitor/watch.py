"""Watches one training loop, whichever framework runs it, and keeps its files up to date."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trainfeed.feed.window import Window
from trainfeed.monitor import facts, resources
from trainfeed.monitor.clock import StepClock
from trainfeed.monitor.spans import Spans, device_module
from trainfeed.monitor.stalls import Watchdog
from trainfeed.runtime import json_files, machine
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.json_files import Log, Record
from trainfeed.runtime.session import Session

_VISION_STEPS, _VISION_EVERY = range(2, 5), 500
_MAX_ERROR = 2000


class Monitor:
    """Every rank has one. Only rank 0 writes."""

    def __init__(self, session: Session, folder: Path, device: torch.device) -> None:
        self.is_timing = session.settings.timing
        self.clock = StepClock()
        self.spans = Spans(device_module(device) if self.is_timing else None)
        self.watchdog = Watchdog(session.world.rank, session.heartbeat)
        self.run: Record = {}  # run.json, on rank 0
        self._session, self._world, self._folder, self._device = session, session.world, folder, device
        self._writes = session.world.is_first
        self._steps = Log(folder / "steps.jsonl")
        self._videos = Log(folder / "videos.jsonl")
        self._resources = Log(folder / "resources.jsonl")
        self._sampler: resources.Sampler | None = None
        self._step = 0  # the one under way
        self._taken = 0

    @never_fatal
    def begin(self, step: int, earlier: Path | None, about: facts.About) -> None:
        """`earlier` is the folder of the run that is resumed after `step`."""
        self._step = step + 1
        if self.is_timing:
            self.watchdog.start()
        if self._writes:
            self._start_files(step, earlier, about)
        self.clock = StepClock()

    def _start_files(self, step: int, earlier: Path | None, about: facts.About) -> None:
        world = self._world
        for log in (self._steps, self._videos, self._resources):
            log.restart(step, earlier)
        if self.is_timing:
            gpus = resources.gpu_sources(self._device, world.local_size)
            self._sampler = resources.Sampler(self._resources, lambda: self._step, gpus)
            self._sampler.start()
        self.run = {
            "status": "running",
            "settings": self._session.settings.as_dict(),
            "versions": facts.versions(),
            "machine": {"ranks": world.size, "cores_per_rank": machine.cores_per_rank(world.local_size)},
            **dataclasses.asdict(about),
            "phases": dict(self._session.phases),
        }
        json_files.write(self._folder / facts.RUN_FILE, self.run)

    def begin_fetch(self) -> None:
        self.close_step()
        self.watchdog.doing = "waiting for its own data"
        self.clock.begin_fetch()

    @never_fatal
    def end_fetch(self, window: Window, model: torch.nn.Module | None = None, is_interleaved: bool = False) -> None:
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
            (forwards,) = self._world.numbers([spans["forward"]])
            self._record(step, epoch, spans, forwards)

    @never_fatal
    def _record(self, step: int, epoch: float | None, spans: dict[str, float], forwards: list[float]) -> None:
        parts = {
            "forward_s": spans["forward"],
            # DeepSpeed steps inside the backward pass.
            "backward_s": max(spans["passes"] - spans["forward"] - spans["engine_step"], 0.0),
            "optimizer_s": spans["optimizer"] + spans["engine_step"],
        }
        if "vision" in spans:
            parts["vision_forward_s"] = spans["vision"]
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
    def close_step(self) -> None:
        line = self.clock.close()
        if line is not None and self._writes:
            self._steps.append([line])

    @never_fatal
    def end(self, error: BaseException | None) -> None:
        self.watchdog.stop()
        if self._sampler:
            self._sampler.stop()
        self.close_step()
        if not self.run:
            return
        self.run["status"] = "finished" if error is None else _status_after(error)
        if error:
            self.run["error"] = f"{type(error).__name__}: {error}"[:_MAX_ERROR]
        json_files.write(self._folder / facts.RUN_FILE, self.run)


def _status_after(error: BaseException) -> str:
    """An error can name the status, as a stop by a signal does. Those of HTTP clients have a number there."""
    status = getattr(error, "status", None)
    return status if isinstance(status, str) else "failed"

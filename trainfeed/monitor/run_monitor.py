"""Watches one training loop, whichever framework runs it, and keeps its files up to date."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor import facts, resources
from trainfeed.monitor.clock import StepClock
from trainfeed.monitor.spans import Spans, Timer, TimeSpan, device_module
from trainfeed.monitor.stalls import Computing, Watchdog
from trainfeed.monitor.step_line import LoadCounter
from trainfeed.reading.recording import Read
from trainfeed.runtime import json_files, machine
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.json_files import JsonLinesLog, Record
from trainfeed.runtime.redaction import redact_text
from trainfeed.runtime.session import Session

_VISION_STEPS, _VISION_EVERY = range(2, 5), 500
_MAX_ERROR = 2000
_LOSSES = ("loss", "eval_loss")


class Monitor:
    """Times the steps of one rank, and watches for stalls. Every rank has one, but only rank 0 writes files."""

    def __init__(self, session: Session, folder: Path, device: torch.device) -> None:
        self.is_timing = session.settings.timing
        self._timer = Timer(device_module(device) if self.is_timing else None)
        self.clock = StepClock(self._timer, session.world)
        self.spans = Spans(self._timer)
        self.watchdog = Watchdog(session.world.rank, session.heartbeat)
        self.run: Record = {}  # the contents of run.json, on rank 0
        self._session, self._world, self._folder, self._device = session, session.world, folder, device
        self._writes = session.world.is_rank0
        self._steps = JsonLinesLog(folder / "steps.jsonl")
        self._videos = JsonLinesLog(folder / "videos.jsonl")
        self._resources = JsonLinesLog(folder / "resources.jsonl")
        self._losses = JsonLinesLog(folder / "losses.jsonl")
        self._load_counter = LoadCounter(0, None)
        self._counted: list[BatchMetadata] = []  # the batches of the step under way, unless another rank counts them
        self._sampler: resources.ResourceSampler | None = None
        self._step = 0  # the one under way
        self._taken = 0

    @never_fatal
    def begin(self, step: int, earlier: Path | None, run_info: facts.RunInfo) -> None:
        """Start monitoring after `step`. On a resume, `earlier` is the log folder of the run that is continued."""
        self._step = step + 1
        micro_batches = run_info.plan.get("accumulation", 0) if self._world.size > 1 else 0
        # Set before anything can fail on one rank alone.
        self._load_counter = LoadCounter(micro_batches, run_info.model.video_patch)
        if self.is_timing:
            self.watchdog.start()
        if self._writes:
            self._start_files(step, earlier, run_info)
        self.clock = StepClock(self._timer, self._world)

    def _start_files(self, step: int, earlier: Path | None, run_info: facts.RunInfo) -> None:
        world, cores = self._world, machine.cores_per_rank(self._world.local_size)
        for log in (self._steps, self._videos, self._resources, self._losses):
            log.restart(step, earlier)
        if self.is_timing:
            gpus = resources.gpu_sources(self._device, world.local_size)
            others = resources.OtherJobs(world.local_size, cores)
            self._sampler = resources.ResourceSampler(self._resources, lambda: self._step, [others.read, *gpus])
            self._sampler.start()
        self.run = {
            "status": "running",  # and later finished, stopped or failed
            "process": facts.own_process(),
            "settings": self._session.settings.as_dict(),
            "versions": facts.versions(),
            "machine": {"ranks": world.size, "cores_per_rank": cores, "torch_threads": torch.get_num_threads()},
            "framework": run_info.framework,
            "plan": dict(run_info.plan),
            "loader": dataclasses.asdict(run_info.loader),
            "model": dataclasses.asdict(run_info.model),
            "options": dict(run_info.options),
            "phases": dict(self._session.phases),
        }
        json_files.write(self._folder / facts.RUN_FILE, self.run)

    def begin_fetch(self) -> None:
        """Close the previous step, and start timing the wait for data."""
        self.clock.close()
        self._write_lines()
        self.watchdog.activity = "waiting for its own data"
        self.clock.begin_fetch()

    @never_fatal
    def end_fetch(
        self, step_batches: StepBatches, model: torch.nn.Module | None = None, is_interleaved: bool = False
    ) -> None:
        """End the wait for data, and log the video reads. With a model, also time its vision tower on a few steps."""
        if not self.is_timing:
            return
        self.clock.end_fetch(step_batches.waits, step_batches.totals, is_interleaved)
        self.watchdog.activity = Computing(self._step, step_batches.metadata, self.spans)
        if step_batches.by_rank[self._world.rank].batches:  # or else another rank counts the same batches
            self._counted = step_batches.metadata
        if step_batches.reads:
            self._videos.append(_video_line(self._step, read) for read in step_batches.reads)
        if model is not None and self._writes and self._taken % _VISION_EVERY in _VISION_STEPS:
            self.spans.watch_vision(model)

    def recount(self, metadata: list[BatchMetadata]) -> None:
        """Count the tokens again, for a trainer that generates them. Call it on every rank, before `end_step`."""
        if self.is_timing:
            own = [sum(batch.tokens for batch in metadata), sum(batch.padded_tokens for batch in metadata)]
            self.clock.set_tokens(*map(sum, self._world.all_gather_floats(own)))
            self._counted = metadata

    def end_step(self, step: int, epoch: float | None) -> None:
        """End the step's compute time, without waiting for the device. Call it on every rank."""
        self.spans.stop("optimizer")
        self.watchdog.activity = f"waiting for the other ranks to end step {step:,}"
        spans = self.spans.take()
        self._step, self._taken = step + 1, self._taken + 1
        if self.is_timing:
            self.clock.end_step(step, epoch, spans, self._load_counter.count(self._counted))
            self._counted = []
            self.watchdog.activity = f"logging step {step:,}"
            self.watchdog.record_progress(self.clock.latest_step_s)

    def log(self, step: int, logs: dict[str, float], is_training: bool) -> None:
        """Store the losses of a framework's log entry. If the entry is about training, add our timings to it."""
        if self._writes:
            self._keep_losses(step, logs)
        if is_training:
            logs.update(self.clock.averages())

    @never_fatal
    def _keep_losses(self, step: int, logs: Mapping[str, float]) -> None:
        # Each evaluation set logs its own runtime. That separates eval_SET_loss from parts such as eval_nll_loss.
        of_sets = [name.removesuffix("runtime") + "loss" for name in logs if re.fullmatch("eval_.+_runtime", name)]
        losses = {name: float(logs[name]) for name in (*_LOSSES, *of_sets) if name in logs}
        if losses:
            kept = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}  # JSON has no NaN
            self._losses.append([{"step": step, **kept}])

    @contextmanager
    def pause(self, part: str, activity: str) -> Iterator[None]:
        """Time an evaluation ("eval_s") or a save ("save_s"), as part of the step's other time."""
        started = self._timer.mark()
        self.watchdog.activity = activity
        try:
            yield
        finally:
            if self.is_timing:
                self.clock.add_pause(TimeSpan(part, started, self._timer.mark()))
            self.watchdog.record_progress()

    def close_step(self) -> None:
        """Wait for the device, and write the line of every step that has ended. Call it on every rank, at a save."""
        self.clock.close()
        self.clock.catch_up()
        self._write_lines()

    def _write_lines(self) -> None:
        lines = self.clock.take_lines()
        if lines and self._writes:
            self._steps.append(line.as_record() for line in lines)

    @never_fatal
    def end(self, error: BaseException | None) -> None:
        """Stop monitoring, and write the final status. Unless there is an error, call it on every rank."""
        self.watchdog.stop()
        if self._sampler:
            self._sampler.stop()
        self.clock.close()
        if error is None:
            self._catch_up_at_the_end()
        self.clock.give_up_on_other_ranks()
        self._write_lines()
        if not self.run:
            return
        if error is None:
            self.run["status"] = "finished"
        else:
            status = getattr(error, "status", None)  # `Stopped` names its own; an HTTP error has a number here
            self.run["status"] = status if isinstance(status, str) else "failed"
            self.run["error"] = redact_text(f"{type(error).__name__}: {error}")[:_MAX_ERROR]  # a cut can hide a URL
        json_files.write(self._folder / facts.RUN_FILE, self.run)

    @never_fatal
    def _catch_up_at_the_end(self) -> None:
        """Finish the last lines. No collective of ours follows, so a failure cannot put the ranks out of sync."""
        self.clock.catch_up()


def _video_line(step: int, read: Read) -> Record:
    fields = {name: round(value, 5) if isinstance(value, float) else value for name, value in vars(read).items()}
    return {"step": step, **fields}

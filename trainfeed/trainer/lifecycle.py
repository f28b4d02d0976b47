"""Defines what happens at each point of a run, whichever loop drives it. Most methods are collectives."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from trainfeed.checkpoint import guards
from trainfeed.checkpoint.resume import Resumption
from trainfeed.checkpoint.saving import RunState, Stateful
from trainfeed.errors import TrainfeedError
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor.facts import RunInfo
from trainfeed.monitor.run_monitor import Monitor
from trainfeed.report.page import Reporter
from trainfeed.row_losses.recorder import RowLossRecorder
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import Ledger, SplitLedger
from trainfeed.rows.row_ids import ROW_BITS, Ids, RowCatalog
from trainfeed.rows.totals import TRAINING, PreprocessingSummary, RowCounts
from trainfeed.runtime import console, json_files, upgrade
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer.out_of_memory import OutOfMemory

EARLY_STEPS, EARLY_S = 10, 30.0  # the early verdict waits for both


class Lifecycle:
    """Keeps the ledger, the monitor, the report and the checkpoint's state in step with a training loop.

    Call `resume` if needed, then `begin`, and then for each step `begin_step`, `admit` and `end_step`.
    """

    def __init__(self, session: Session, catalog: RowCatalog, output_dir: str, device: torch.device) -> None:
        """The session's ranks must have joined."""
        self.world = world = session.world
        self.session, self._output_dir = session, output_dir
        folder = Path(output_dir) / json_files.FOLDER
        self.ledger = Ledger(session, catalog, output_dir, trains=True)
        self.training = SplitLedger(self.ledger, TRAINING)
        self.is_stopping = False  # every rank has raised the same kind of error, so they can still save together
        self.monitor = Monitor(session, folder, device)
        self.row_losses = RowLossRecorder(session, catalog, folder)
        self.out_of_memory = OutOfMemory(catalog, world)
        self._totals = self.training.totals
        self.collator: FaultTolerantCollator | None = None  # None if the loader does not say which rows a batch has
        self._reporter = Reporter(folder, session.settings.timing) if world.is_rank0 else None
        self._state = RunState(world, [self])
        self._plan: Record = {}
        self._stored_bad_rows: Record | None = None
        self._began: float | None = None  # until the early verdict is given
        self._steps = 0
        self._open_epoch: int | None = None  # one that has had steps, and has no line in the ledger yet

    def track(
        self, position: Stateful, collator: FaultTolerantCollator | None, summary: PreprocessingSummary | None
    ) -> None:
        """Say what the run trains on, and which part of a checkpoint holds the loop's position."""
        self._state.parts.append(position)
        self.training.preprocessing, self.collator = summary, collator
        self.monitor.watchdog.collator = collator
        self.row_losses.datasets.update(np.unique(summary.rows >> ROW_BITS).tolist() if summary else ())

    def state_dict(self) -> Record:
        bad_rows = self.training.bad_rows.state_dict()
        return {"plan": self._plan, "stopped": self.is_stopping, **self._totals.state_dict(), **bad_rows}

    def load_state_dict(self, state: Record) -> None:
        state = upgrade.checkpoint_totals(state)
        if state["epoch_totals"] is None:
            return
        self._totals.load_state_dict(state)
        self.training.bad_rows.streamed = state["streamed_rows"]
        if not state["stopped"]:  # or else the user has been asked to fix them
            self._stored_bad_rows = {"bad_rows": dict(state["bad_rows"])}

    def resume(self, checkpoint: Path) -> bool:
        """Load a checkpoint's state. Return False if it was made without trainfeed."""
        return self._state.load(checkpoint)

    def begin(self, step: int, checkpoint: Path | None, resumption: Resumption | None, run_info: RunInfo) -> None:
        """Print the plan and open the logs. `step` is 0 unless the run resumes."""
        self.session.hooks.on_begin(run_info, self.collator)
        self._plan, self.out_of_memory.about = run_info.plan, run_info
        lines = [*self.session.describe(), "Plan", *(f"  {line}" for line in run_info.plan["text"])]
        if resumption:
            lines += [f"Resuming after step {step:,}.", *resumption.lines]
        if self._reporter:
            console.block(f"Training in {run_info.framework}", [*lines, self._reporter.place])
        earlier = checkpoint.parent / json_files.FOLDER if checkpoint else None
        if resumption:
            self._restore_totals(resumption)
        self.monitor.begin(step, earlier, run_info)
        self._began = time.monotonic()
        self.ledger.open(step, earlier)
        self.row_losses.open(step, earlier, resumption.edited if resumption else ())
        self.training.record_preprocessing()
        self.training.bad_rows.check()

    def _restore_totals(self, resumption: Resumption) -> None:
        if resumption.starts_epoch:
            self._totals.reset()
        elif self.collator or not resumption.is_same_data:  # an unchanged stream keeps its totals
            self._totals.start_with(resumption.done_rows, resumption.skipped_rows)
        if self._stored_bad_rows and resumption.is_same_data:
            self.training.bad_rows.load_state_dict(self._stored_bad_rows)

    def begin_step(self) -> None:
        """Start timing a step's fetch, and keep the report up to date."""
        self.monitor.begin_fetch()
        if not self._reporter or not self.monitor.run:
            return
        if self._began is not None and self._steps >= EARLY_STEPS and time.monotonic() - self._began >= EARLY_S:
            self._began = None
            self._reporter.print_early_verdict(self.monitor.run, self._steps)
        if not self.session.hooks.repeats_rows:
            self._reporter.update_if_due(self.monitor.run)

    def exchange(
        self, metadata: list[BatchMetadata], waited_s: float, counts: bool, error: TrainfeedError | None = None
    ) -> StepBatches:
        """Add up one step's batches over the ranks. See `StepBatches.exchange`."""
        batches = StepBatches.exchange(self.world, metadata, waited_s, counts, self.session.settings.timing, error)
        self.session.hooks.on_batches(batches)
        return batches

    def admit(self, step_batches: StepBatches, epoch: int, step: int, checks_limit: bool = True) -> None:
        """Record a step's rows in the ledger. `epoch` counts from 1. Raise DataError if too many are bad."""
        self.training.record(step_batches.row_counts, epoch, step, checks_limit)
        self._open_epoch = epoch

    def note(self, events: list[RowEvent], epoch: int, step: int) -> None:
        """Record rows that are in no batch. Every rank must be given the same events."""
        self.training.record(RowCounts(events), epoch, step, checks_limit=False)

    @contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """Mark a block that raises our errors on every rank or on none, so that the run can save before it stops."""
        try:
            yield
        except TrainfeedError:
            self.is_stopping = True
            raise

    def end_step(self, step: int, epoch: float | None) -> None:
        self._steps += 1
        self.monitor.end_step(step, epoch)
        self.session.hooks.on_step_end()

    def begin_epoch(self) -> None:
        """Reset the epoch's totals. Do not call it for the run's first epoch, which may be resumed."""
        self._totals.reset()

    def end_epoch(self, epoch: int, step: int, is_complete: bool, expected: Ids | None) -> None:
        """Write the epoch's totals. `expected` has the rows that a complete epoch must cover, if they are known."""
        self.session.heartbeat.forget_the_dead()
        self._open_epoch = None
        if not self.session.hooks.repeats_rows:
            self.training.end_pass(epoch, step, is_complete, expected)

    def save(self, checkpoint: Path, step: int, epoch: float | None) -> None:
        """Add our state to a checkpoint, after the framework has written its own files, and update the report."""
        self._state.save(checkpoint, step, epoch)
        self.monitor.close_step()  # a run resumed from this save keeps the lines up to it
        self.row_losses.finish()
        self.write_report()

    def write_report(self) -> None:
        """Write the report on rank 0, once the run has begun."""
        if self._reporter and self.monitor.run:
            self._reporter.write(self.monitor.run)

    def _end(self, error: BaseException | None) -> None:
        self.monitor.end(error)
        self.row_losses.finish(is_alone=error is not None)
        if not self._reporter or not self.monitor.run:
            return
        open_epoch = []
        # The totals of a run that failed include the step that it did not finish.
        if self._open_epoch and self._totals.samples and self.monitor.run["status"] != "failed":
            open_epoch.append(str(self._totals.summarize(self._open_epoch, None, False)))
        self._reporter.print_summary(self.monitor.run, open_epoch)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the lock on output_dir around the loop, and close the logs however the loop ends."""
        with Patches() as patches:
            guards.lock_output_dir(patches, self._output_dir, self.world)
            try:
                yield
            except BaseException as error:
                self._end(error)
                raise
            self._end(None)

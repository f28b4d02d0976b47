"""What happens at each point of a run, whichever loop drives it. Most methods are collectives."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from trainfeed.feed.builder import Builder
from trainfeed.feed.tags import Tag
from trainfeed.feed.window import Window
from trainfeed.monitor.facts import About
from trainfeed.monitor.watch import Monitor
from trainfeed.report.reporter import Reporter
from trainfeed.rows.account import Account
from trainfeed.rows.ledger import Ledger
from trainfeed.rows.notes import Note
from trainfeed.rows.origins import Catalog, Ids
from trainfeed.rows.totals import EpochTotals
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.session import Session
from trainfeed.trainer.out_of_memory import OutOfMemory
from trainfeed.trainer.progress import Resumption
from trainfeed.trainer.run_state import Part, RunState

EARLY_STEPS, EARLY_S = 10, 30.0  # the early verdict waits for both


class Lifecycle:
    """In order: `resume` if need be, `begin`, then for each step `begin_step`, `admit` and `end_step`."""

    def __init__(self, session: Session, catalog: Catalog, output_dir: str, device: torch.device) -> None:
        """The session's ranks must have joined."""
        self.world = world = session.world
        self._session = session
        folder = Path(output_dir) / json_files.FOLDER
        self.ledger = Ledger(folder, catalog, session.settings.max_bad_rows, world.is_first)
        self.monitor = Monitor(session, folder, device)
        self.out_of_memory = OutOfMemory(catalog, world)
        self.account: Account | None = None  # None for a stream
        self._totals = EpochTotals()
        self._reporter = Reporter(folder, session.settings.timing) if world.is_first else None
        self._state = RunState(world, [self])
        self._plan: Record = {}
        self._stored_books: Record | None = None
        self._began: float | None = None  # until the early verdict is given
        self._steps = 0
        self._open_epoch: int | None = None  # one that has had steps, and has no line in the ledger yet

    def track(self, position: Part, builder: Builder | None, account: Account | None) -> None:
        """Say what the run trains on, and which part of a checkpoint holds the loop's position."""
        self._state.parts.append(position)
        self.account = account
        self.monitor.watchdog.builder = builder

    def state_dict(self) -> Record:
        return {"plan": self._plan, **self._totals.state_dict(), **self.ledger.bad_rows.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        if "epoch_totals" in state:  # release 0.1.0 kept no books in Megatron-SWIFT's checkpoints
            self._totals.load_state_dict(state)
            self._stored_books = {"bad_rows": dict(state["bad_rows"])}

    def resume(self, checkpoint: Path) -> bool:
        """False for a checkpoint that was made without trainfeed."""
        return self._state.load(checkpoint)

    def begin(
        self,
        step: int,
        checkpoint: Path | None,
        resumption: Resumption | None,
        about: About,
        set_up: Sequence[str] = (),
    ) -> None:
        """After `step`, which is 0 unless the run resumes. `set_up` has more lines for the console."""
        self._plan, self.out_of_memory.about = about.plan, about
        lines = [*self._session.describe(), *set_up, "Plan", *(f"  {line}" for line in about.plan["text"])]
        if resumption:
            lines += [f"Resuming after step {step:,}.", *resumption.lines]
        if self._reporter:
            console.block(f"Training in {about.framework}", [*lines, self._reporter.place])
        earlier = checkpoint.parent / json_files.FOLDER if checkpoint else None
        if resumption:
            self._continue_books(resumption)
        self.monitor.begin(step, earlier, about)
        self._began = time.monotonic()
        self.ledger.open(step, earlier, self.account)

    def _continue_books(self, resumption: Resumption) -> None:
        if resumption.starts_epoch:
            self._totals.reset()
        elif self.account is not None or not resumption.is_same_data:  # an unchanged stream keeps its totals
            self._totals.start_with(resumption.done_rows)
        if self._stored_books and resumption.is_same_data:
            self.ledger.bad_rows.load_state_dict(self._stored_books)

    def begin_step(self) -> None:
        self.monitor.begin_fetch()
        if not self._reporter or not self.monitor.run:
            return
        if self._began is not None and self._steps >= EARLY_STEPS and time.monotonic() - self._began >= EARLY_S:
            self._began = None
            self._reporter.tell_early(self.monitor.run, self._steps)
        self._reporter.keep_current(self.monitor.run)

    def exchange(self, tags: list[Tag], waited_s: float, counts: bool) -> Window:
        return Window.exchange(self.world, tags, waited_s, counts, with_reads=self._session.settings.timing)

    def admit(self, window: Window, epoch: int, step: int) -> None:
        """Enter a window's rows in the books. `epoch` counts from 1. Raises DataError if too many are bad."""
        sums, bad_rows = window.totals, self.ledger.bad_rows
        self._totals.add_batches(round(sums.rows), round(sums.rows_checksum), round(sums.samples), round(sums.fillers))
        self._open_epoch = epoch
        bad_rows.streamed += round(sums.rows)
        bad_rows.remove(window.recovered)
        self.note(window.notes, epoch, step)

    def note(self, notes: list[Note], epoch: int, step: int) -> None:
        """Every rank must be given the same notes."""
        if account := self.account:
            notes = [note for note in notes if not account.has_told(note)]
        self._totals.add_notes(notes)
        self.ledger.record(notes, epoch, step)

    def end_step(self, step: int, epoch: float | None) -> None:
        self._steps += 1
        self.monitor.end_step(step, epoch)

    def begin_epoch(self) -> None:
        """Not for the first, which may be resumed."""
        self._totals.reset()

    def end_epoch(self, epoch: int, step: int, is_whole: bool, expected: Ids | None) -> None:
        """`expected` holds the rows that a whole epoch must account for, if the sampler promises any."""
        self._session.heartbeat.forget_the_dead()
        self._open_epoch = None
        can_verify = is_whole and expected is not None
        self.ledger.close_epoch(self._totals.summed_up(epoch, self.account if can_verify else None, is_whole), step)
        if is_whole and expected is not None:
            self._totals.verify(epoch, expected)

    def save(self, checkpoint: Path, step: int, epoch: float | None) -> None:
        """Once the framework has written its own files."""
        self._state.save(checkpoint, step, epoch)
        self.monitor.close_step()  # a run resumed from this save keeps the lines up to it
        if self._reporter and self.monitor.run:
            self._reporter.write(self.monitor.run)

    def _end(self, error: BaseException | None) -> None:
        self.monitor.end(error)
        if not self._reporter or not self.monitor.run:
            return
        open_epoch = []
        # The books of a run that failed include the step that it did not finish.
        if self._open_epoch and self._totals.samples and self.monitor.run["status"] != "failed":
            open_epoch.append(str(self._totals.summed_up(self._open_epoch, None, False)))
        self._reporter.tell_the_end(self.monitor.run, open_epoch)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the loop, however it ends."""
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

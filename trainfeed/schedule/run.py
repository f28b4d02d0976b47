"""Holds one training loop to its plan."""

import dataclasses
import socket
from pathlib import Path
from typing import Any

import torch

from trainfeed import console, machine, ranks, store
from trainfeed.errors import ScheduleError
from trainfeed.host import Host
from trainfeed.schedule import checkpoints, legacy, tuning
from trainfeed.schedule.feed import Feed, base_loader
from trainfeed.schedule.ledger import Ledger, describe_account
from trainfeed.schedule.notes import Note
from trainfeed.schedule.plan import Plan
from trainfeed.schedule.window import Window
from trainfeed.settings import Settings


class Schedule:
    def __init__(self, trainer: Any, loader: Any, settings: Settings, host: Host, ledger: Ledger) -> None:
        self._trainer = trainer
        self._stop_was_requested = False
        self._epoch_has_steps = False
        self.ledger = ledger
        self.loss_kind = host.loss_kind_of(trainer)
        # DeepSpeed's sequence parallelism wraps the loader again and multiplies its length.
        self._parts = trainer.get_sp_size() if hasattr(trainer, "get_sp_size") else 1
        can_mask = self.loss_kind == "tokens"
        self.feed = feed = Feed.adopt(loader, host, trainer.train_dataset, can_mask, True, deal=self._parts == 1)
        layout = feed.dealer.layout if feed.dealer else None
        batches = feed.batches and feed.batches * self._parts
        self.plan = Plan.of(trainer.args, layout, batches, ranks.world(), settings.save_every_epochs)
        self.account = host.provenance.account(feed.builder.origins) if feed.builder else None
        builder = feed.builder
        self._dataset = checkpoints.dataset_digest(builder.rows.base, builder.origins) if builder else None
        if feed.batches and not feed.dealer and settings.drop_last is False:
            settings.refuse(["drop_last"], "trainfeed cannot see how this loader shares rows among the ranks")
        if feed.batches == 0 and self.account:
            console.say(*describe_account(self.account, None))
        self.plan.check()
        machine.set_local_ranks(ranks.joined([socket.gethostname()]).count(socket.gethostname()))
        if settings.tune_loader:
            tuning.tune(feed, host.unset, self.plan.accumulation)

    @property
    def copies(self) -> int:
        """How many ranks hold the same batches."""
        return max(ranks.world() // self.plan.ranks, 1)

    def describe(self) -> list[str]:
        builder, layout = self.feed.builder, self.plan.layout
        if builder is None or layout is None or self.account is None:
            return self.plan.describe()
        size = len(builder.rows.dataset)
        lines = describe_account(self.account, size) + self.plan.describe(self.loss_kind != "tokens")
        if self.copies > 1:
            lines.append(f"{self.copies} processes share each rank's batches (sequence or tensor parallelism)")
        if self.loss_kind == "groups" and self.feed.dealer:
            lost = size % getattr(self.feed.dealer.sampler, "batch_size", 1)
            lines.append(f"a sample is one generation; whole groups cost {console.count(lost, 'row')} an epoch")
        return lines

    def as_dict(self) -> dict[str, Any]:
        account = self.account
        rows = {"rows_in_files": account.in_files, "rows": account.kept, "removed": account.removed} if account else {}
        return {**rows, **self.plan.as_dict(), "text": self.describe()}

    def begin(self, state: Any, control: Any, checkpoint: Path | None) -> None:
        if state.global_step:  # a resumed run takes this from its checkpoint
            self.plan = dataclasses.replace(self.plan, save_steps=state.save_steps or 0)
        if state.max_steps != self.plan.scheduled_steps:
            raise ScheduleError(
                f"The trainer would run {state.max_steps} steps, but its loader and arguments come to "
                f"{self.plan.scheduled_steps}. Install a version from trainfeed's support table (`trainfeed doctor`)."
            )
        console.say("Plan", *(f"  {line}" for line in self.describe()))
        if checkpoint and state.global_step:
            self._resume(state, control, checkpoint)
        self.ledger.open(state.global_step, checkpoint and checkpoint.parent / store.FOLDER, self.account)

    def _resume(self, state: Any, control: Any, checkpoint: Path) -> None:
        feed, plan, args = self.feed, self.plan, self._trainer.args
        stored = ranks.from_first(checkpoints.read(checkpoint) if ranks.rank() == 0 else None)
        changed = None if stored is None else checkpoints.changes(stored, plan, self._dataset, self._seed)
        console.say(*checkpoints.describe_resume(plan, state.global_step, state.epoch, changed))
        epoch, done = divmod(state.global_step, plan.steps_per_epoch or plan.scheduled_steps)
        position = done * plan.accumulation // self._parts
        if stored and feed.batches is None:  # the trainer knows nothing of a stream's earlier passes
            feed.epoch_offset, (epoch, position) = stored["position"][0] - epoch, stored["position"]
        if args.ignore_data_skip:
            console.say("ignore_data_skip is set, so this epoch starts again from its first row.")
        else:
            feed.resume_at = epoch, position
            feed.hides_skipped = legacy.restarts_its_count()
        if stored and not changed:
            self.ledger.restore(stored)
            if feed.dealer:
                feed.dealer.restore(stored["order_state"])
        base = base_loader(feed.loader)
        if epoch and getattr(base, "persistent_workers", False) and base.generator is None:
            # An unbroken run seeds such workers only once, so seeding them now must not move the global generator.
            base.generator = torch.Generator().manual_seed(args.seed + epoch)
        if state.global_step >= plan.total_steps:  # the loop would take one more step before it looks
            feed.is_finished = control.should_training_stop = True

    @property
    def _seed(self) -> list[Any]:
        return [self._trainer.args.seed, self._trainer.args.data_seed]

    def admit(self, window: Window, step: int) -> None:
        """Record the batches of `step` before they are trained."""
        feed, notes = self.feed, list(window.notes)
        if feed.dealer and feed.builder:
            feed.dealer.known_bad.update(window.bad)
            if feed.position == feed.batches:
                reason = "GRPO needs whole groups" if self.loss_kind == "groups" else "drop_last"
                notes += [Note(row, "dropped", reason) for n in feed.dealer.left_out for row in feed.builder.ids(n)]
        self.ledger.add(window.totals, notes)
        self.ledger.record(notes, epoch=feed.epoch + 1, step=step)

    def end_step(self, state: Any, control: Any) -> None:
        feed, plan = self.feed, self.plan
        self._epoch_has_steps = True
        if feed.hides_skipped and feed.batches:
            state.epoch = feed.epoch + feed.position / feed.batches
        elif feed.epoch_offset:
            state.epoch += feed.epoch_offset
        saves_anyway = plan.save_strategy == "epoch" and plan.ends_epoch(state.global_step)
        if plan.is_epoch_multiple(state.global_step) and not saves_anyway:
            control.should_save = True

    def end_epoch(self, control: Any) -> None:
        self._stop_was_requested |= control.should_epoch_stop
        feed, account = self.feed, self.account
        if self._epoch_has_steps:
            self.ledger.totals["cut"] += sum(note.action == "cut" for note in account.notes) if account else 0
            is_row = account and self.plan.layout and self.plan.layout.samples == account.kept + account.repeats
            whole = feed.position == feed.batches or (feed.batches is None and not control.should_training_stop)
            self.ledger.close_epoch(feed.epoch + 1, "row" if is_row else "sample", whole)
        self._epoch_has_steps = False

    def saved(self, state: Any, checkpoint: Path) -> None:
        feed = self.feed
        mid_epoch = not self.plan.ends_epoch(state.global_step)
        record = {
            "step": state.global_step,
            "epoch": state.epoch,
            "ends_epoch": not mid_epoch,
            "plan": self.as_dict(),
            "position": [feed.epoch, feed.position],
            "dataset": self._dataset,
            "seed": self._seed,
            "order_state": feed.dealer.order_state(mid_epoch) if feed.dealer else None,
        }
        checkpoints.write(checkpoint, {**record, **self.ledger.state(mid_epoch)})

    def end(self, state: Any, control: Any) -> None:
        requested = control.should_training_stop or self._stop_was_requested
        if state.global_step < self.plan.total_steps and not requested:
            raise ScheduleError(
                f"Training ended after {state.global_step:,} of {self.plan.total_steps:,} planned steps, "
                "though nothing asked it to stop. The model has not been trained as configured."
            )

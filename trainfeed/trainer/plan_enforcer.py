"""Holds one loop of a `transformers.Trainer` to its plan."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState

from trainfeed.balance.balancer import Balance
from trainfeed.checkpoint.data_state import DataState
from trainfeed.checkpoint.resume import Progress
from trainfeed.errors import ScheduleError, TrainfeedError
from trainfeed.loader import autosize
from trainfeed.loader.framework import Framework
from trainfeed.loader.generation import GenerationLoader
from trainfeed.loader.loaders import FetchedBatch, MapStyleLoader, base_loader
from trainfeed.loader.sharding import Seeds
from trainfeed.loader.step_batches import StepBatches
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.session import Session
from trainfeed.schedule.plan import Plan
from trainfeed.streaming.stream_loader import StreamLoader
from trainfeed.trainer import balance_setup, old_versions
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.loader_setup import LoaderWrapper, rows_left_out


class PlanEnforcer:
    _balance: Balance  # once `balance_steps` has been called

    def __init__(
        self,
        trainer: Trainer,
        make_loader: Callable[[], DataLoader],
        session: Session,
        framework: Framework,
        lifecycle: Lifecycle,
    ) -> None:
        self._trainer, self._lifecycle, self._world = trainer, lifecycle, session.world
        self._session, self._framework = session, framework
        self._stop_was_requested = False
        self._counted_epoch: int | None = None  # the one whose rows are being added up
        self._epoch_has_steps = False
        self.loss_kind = framework.loss_kind_of(trainer)
        args, settings, source = trainer.args, session.settings, trainer.train_dataset

        # DeepSpeed's sequence parallelism wraps the loader again and multiplies its length.
        parts = trainer.get_sp_size() if hasattr(trainer, "get_sp_size") else 1
        adopter = LoaderWrapper(
            session, framework, lifecycle.training.bad_rows, self.loss_kind == "tokens", training=True
        )
        adopter.drop_last = args.dataloader_drop_last
        adopter.drops_repeats = self.loss_kind == "samples" and framework.averages_over_samples(trainer)
        if self.loss_kind == "groups":
            adopter.groups_of = functools.partial(framework.groups_of, trainer, True)
        may_deal = parts == 1 and (self.loss_kind != "groups" or hasattr(source, "__len__"))
        self.feed = feed = adopter.adopt(make_loader(), source, self._world, may_deal)
        # Forgets the batches fetched since the last finished step, so that a checkpoint leaves them out.
        self.rewind = feed.bookmark()
        feed.make_spare = lambda: adopter.adopt(make_loader(), source, World(), may_deal)
        ranks = self._world.size
        if isinstance(feed, StreamLoader):
            feed.window, ranks = args.gradient_accumulation_steps, feed.sharing.ranks
        dealt = feed if isinstance(feed, MapStyleLoader) else None
        batches = feed.batches and feed.batches * parts
        plan = Plan.of(
            args, None if dealt is None else dealt.exact_sampler.layout, batches, ranks, settings.save_every_epochs
        )

        if dealt is None:
            account = framework.account(source, training=True)
        else:
            account = framework.provenance.account(dealt.batch_collator.origins)
        if feed.batches and dealt is None and settings.drop_last is False:
            settings.refuse(["drop_last"], "trainfeed cannot see how this loader shares rows among the ranks")
        if feed.batches == 0 and account:
            console.say(*account.describe(None))
        self._groups = feed.groups if isinstance(feed, GenerationLoader) else None
        (plan.in_groups(self._groups) if self._groups else plan).check()

        self._data = (
            None if dealt is None else DataState(dealt.batch_collator, framework.provenance.hashes, self._world)
        )
        seeds, totals = Seeds(args.seed, args.data_seed), lifecycle.training.totals
        self.progress = Progress(plan, feed, self._data, totals, seeds, self.loss_kind == "groups")
        self.progress.restarts_epoch = args.ignore_data_skip
        self.progress.parts = parts
        self.progress.splits_rows = bool(account and account.pieces)
        lifecycle.track(self.progress, None if dealt is None else dealt.batch_collator, account)
        self._media_lines = [] if dealt is None else framework.describe_media(dealt.batch_collator.origins, source)
        self._unset = framework.unset if settings.tune_loader else ()

    @property
    def plan(self) -> Plan:
        """The plan as the model trains it. `progress` has the loader's, whose batches differ in GRPO."""
        return self.progress.plan.in_groups(self._groups) if self._groups else self.progress.plan

    @property
    def copies(self) -> int:
        """How many ranks in a row hold the same batches."""
        return max(self._world.size // self.plan.ranks, 1)

    def resume(self, checkpoint: Path) -> None:
        """Before the trainer loads anything but the weights."""
        feed, args = self.feed, self._trainer.args
        saved = self._world.broadcast_from_rank0(lambda: _step_and_epoch(checkpoint))
        if saved is None:  # weights alone: the trainer starts from step 0
            return
        if not self._lifecycle.resume(checkpoint):
            self.progress.resume_without_state(*saved)
        assert self.progress.resumption and feed.resume_at
        if args.ignore_data_skip:
            self.progress.resumption.lines.append(
                "ignore_data_skip is set, so this epoch starts again from its first row."
            )
        feed.hides_skipped = old_versions.restarts_its_count()
        if self._groups:  # the trainer counts its batches to know when to generate, and would start from 0
            self._trainer._step = feed.resume_at[1]
        epoch, base = feed.resume_at[0], base_loader(feed.loader)
        if epoch and getattr(base, "persistent_workers", False) and base.generator is None:
            # An unbroken run seeds such workers only once, so seeding them now must not move the global generator.
            base.generator = torch.Generator().manual_seed(args.seed + epoch)

    def size_loader(self) -> None:
        if isinstance(self.feed, MapStyleLoader) and not self._groups:  # its workers read nothing
            autosize.size_loader(self.feed, self._world, self._unset, self.plan.accumulation)

    def balance_steps(self) -> None:
        """After `resume` and `size_loader`."""
        self._balance = balance_setup.switch_on(self._trainer, self._session, self._framework, self.feed, self.plan)

    def describe(self) -> list[str]:
        feed, account = self.feed, self._lifecycle.training.account
        if not isinstance(feed, MapStyleLoader) or account is None:
            return (account.describe(None) if account else []) + self.plan.describe() + self._balance.describe()
        size = len(feed.batch_collator.samples.dataset)
        repeats = self.loss_kind != "tokens" and not feed.batch_collator.drops_repeats
        lines = account.describe(size) + self._media_lines + self.plan.describe(padding_repeats=repeats)
        if self.copies > 1:
            lines.append(f"{self.copies} processes share each rank's batches (sequence or tensor parallelism)")
        return lines + self._balance.describe()

    def as_dict(self) -> Record:
        record = {**self.plan.as_dict(), "balance": self._balance.as_dict(), "text": self.describe()}
        record["can_fit_videos"] = self._framework.can_fit_videos(self._session.settings)
        if account := self._lifecycle.training.account:
            record.update(rows_in_files=account.in_files, rows=account.kept, removed=account.dropped)
        return record

    def begin(self, state: TrainerState, control: TrainerControl, counted_by_trainer: int | None) -> None:
        if state.global_step:  # a resumed run takes this from its checkpoint
            self.progress.plan = dataclasses.replace(self.progress.plan, save_steps=state.save_steps or 0)
        expected = dataclasses.replace(self.plan, added_steps=0).scheduled_steps
        if counted_by_trainer != expected:
            raise ScheduleError(
                f"The trainer would run {counted_by_trainer} steps, but its loader and arguments come to {expected}. "
                "Install a version from trainfeed's support table (`trainfeed doctor`)."
            )
        if state.global_step >= self.plan.total_steps:  # the loop would take one more step before it looks
            self.feed.is_finished = control.should_training_stop = True

    def admit(self, taken: FetchedBatch, step: int, error: TrainfeedError | None) -> StepBatches:
        """Account for the batches of `step` before they are trained. If any rank has an `error`, all raise one."""
        feed, lifecycle, resumption = self.feed, self._lifecycle, self.progress.resumption
        window = lifecycle.exchange(taken.tags, taken.waited_s, self._world.rank % self.copies == 0, error)
        if not taken.tags:
            return window
        if self._counted_epoch is None and resumption and feed.resume_at and feed.resume_at[0] == feed.epoch:
            lifecycle.note(resumption.notes, feed.epoch + 1, step)
        elif self._counted_epoch != feed.epoch:
            lifecycle.begin_epoch()
        self._counted_epoch = feed.epoch
        lifecycle.admit(window, feed.epoch + 1, step)
        if isinstance(feed, MapStyleLoader) and feed.position == feed.batches:
            reason = self._groups.why_dropped if self._groups else None
            lifecycle.note(rows_left_out(feed, reason), feed.epoch + 1, step)
        return window

    def end_step(self, state: TrainerState, control: TrainerControl) -> None:
        feed, plan = self.feed, self.plan
        self._epoch_has_steps = True
        self.rewind = feed.bookmark()
        if feed.hides_skipped and feed.batches:
            state.epoch = feed.epoch + feed.position / feed.batches
        elif feed.epoch_offset:
            state.epoch += feed.epoch_offset
        saves_anyway = plan.save_strategy == "epoch" and plan.ends_epoch(state.global_step)
        if plan.is_epoch_multiple(state.global_step) and not saves_anyway:
            control.should_save = True

    def end_epoch(self, state: TrainerState, control: TrainerControl) -> None:
        self._stop_was_requested |= control.should_epoch_stop
        feed = self.feed
        if self._epoch_has_steps:
            is_whole = not control.should_training_stop if feed.batches is None else feed.position == feed.batches
            if isinstance(feed, StreamLoader):
                is_whole = feed.has_ended
            has_each_once = isinstance(feed, MapStyleLoader) and feed.exact_sampler.deals_each_once()
            expected = self._data.origins.ids if self._data and has_each_once else None
            self._lifecycle.end_epoch(feed.epoch + 1, state.global_step, is_whole, expected)
        self._epoch_has_steps = False

    def end(self, state: TrainerState, control: TrainerControl) -> None:
        was_requested = control.should_training_stop or self._stop_was_requested
        if state.global_step < self.plan.total_steps and not was_requested:
            raise ScheduleError(
                f"Training ended after {state.global_step:,} of {self.plan.total_steps:,} planned steps, "
                "though nothing asked it to stop. The model has not been trained as configured."
            )


def _step_and_epoch(checkpoint: Path) -> tuple[int, float | None] | None:
    file = checkpoint / "trainer_state.json"
    if not file.is_file():
        return None
    state = json.loads(file.read_bytes())
    return (state["global_step"], state["epoch"]) if state["global_step"] else None

"""Makes one loop of a `transformers.Trainer` follow its plan."""

import dataclasses
import functools
import json
import math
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
from trainfeed.loader.loaders import FetchedBatches, GenerationLoader, MapStyleLoader, base_loader
from trainfeed.loader.sampler import Seeds
from trainfeed.loader.step_batches import StepBatches
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.plan import Plan
from trainfeed.streaming.stream_loader import StreamLoader
from trainfeed.trainer import balance_setup, grouping_setup, old_versions
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.loader_setup import LoaderWrapper, rows_left_out

MakeLoader = Callable[[], DataLoader]


class PlanEnforcer:
    """Wraps the training loader, makes the plan, and checks the loop's steps, epochs and saves against it."""

    _balance: Balance  # once `balance_steps` has been called

    def __init__(
        self,
        trainer: Trainer,
        make_loader: MakeLoader,
        framework: Framework,
        lifecycle: Lifecycle,
        why_not_shared: grouping_setup.WhyNotShared,
    ):
        self._trainer, self._lifecycle, self._framework = trainer, lifecycle, framework
        self._session, self._world = lifecycle.session, lifecycle.world
        self._stop_was_requested = False
        self._counted_epoch: int | None = None  # the one whose rows are being added up
        self._epoch_has_steps = False
        self.loss_kind = kind = framework.loss_kind_of(trainer)
        session, args, settings, source = self._session, trainer.args, self._session.settings, trainer.train_dataset

        # DeepSpeed's sequence parallelism wraps the loader again and multiplies its length.
        parts = trainer.get_sp_size() if hasattr(trainer, "get_sp_size") else 1
        wrapper = LoaderWrapper(session, framework, lifecycle.training.bad_rows, kind == "tokens", training=True)
        wrapper.drop_last = args.dataloader_drop_last
        wrapper.drops_repeats = self.loss_kind == "samples" and framework.averages_over_samples(trainer)
        if self.loss_kind == "groups":
            wrapper.groups_of = functools.partial(framework.groups_of, trainer, True)
        may_shard = parts == 1 and (self.loss_kind != "groups" or hasattr(source, "__len__"))
        self.loader = loader = wrapper.adopt(make_loader(), source, self._world, may_shard)
        # Forgets the batches fetched since the last finished step, so that a checkpoint leaves them out.
        self.rewind = loader.bookmark()
        loader.make_spare = lambda: wrapper.adopt(make_loader(), source, World(), may_shard)
        ranks = self._world.size
        if isinstance(loader, StreamLoader):
            loader.accumulation, ranks = args.gradient_accumulation_steps, loader.sharding.ranks
        collator = loader.collator if isinstance(loader, MapStyleLoader) else None
        layout = loader.slots.layout if isinstance(loader, MapStyleLoader) else None
        plan = Plan.of(args, layout, loader.batches and loader.batches * parts, ranks, settings.save_every_epochs)
        self._grouping = grouping_setup.switch_on(trainer, session, framework, loader, plan, why_not_shared)
        session.hooks.on_loader(loader)

        summary = framework.provenance.summarize(collator.row_ids) if collator else framework.summarize(source, True)
        if loader.batches and not collator and settings.drop_last is False:
            settings.refuse(["drop_last"], "trainfeed cannot see how this loader shares rows among the ranks")
        if loader.batches == 0 and summary:
            console.say(*summary.describe(None))
        self._groups = loader.groups if isinstance(loader, GenerationLoader) else None
        (plan.in_groups(self._groups) if self._groups else plan).check()

        self._data = DataState(collator, framework.provenance.hashes, self._world) if collator else None
        seeds, totals = Seeds(args.seed, args.data_seed), lifecycle.training.totals
        self.progress = Progress(plan, loader, self._data, totals, seeds)
        self.progress.in_groups = kind == "groups"
        self.progress.restarts_epoch = args.ignore_data_skip
        self.progress.parts = parts
        self.progress.splits_rows = bool(summary and summary.pieces)
        lifecycle.track(self.progress, collator, summary)
        self._media_lines = framework.describe_media(collator.row_ids, source) if collator else []
        self._unset = framework.unset if settings.tune_loader else ()

    @property
    def plan(self) -> Plan:
        """The plan as the model trains it. `progress` has the loader's, whose batches differ in GRPO."""
        return self.progress.plan.in_groups(self._groups) if self._groups else self.progress.plan

    @property
    def copies(self) -> int:
        """The number of consecutive ranks that hold the same batches."""
        return max(self._world.size // self.plan.ranks, 1)

    def resume(self, checkpoint: Path) -> None:
        """Restore the position from a checkpoint. Call it before the trainer loads anything but the weights."""
        loader, args = self.loader, self._trainer.args
        saved = self._world.broadcast_from_rank0(lambda: _step_and_epoch(checkpoint))
        if saved is None:  # weights alone: the trainer starts from step 0
            return
        if not self._lifecycle.resume(checkpoint):
            self.progress.resume_without_state(*saved)
        assert self.progress.resumption and loader.resume_at
        if args.ignore_data_skip:
            lines = self.progress.resumption.lines
            lines.append("ignore_data_skip is set, so this epoch starts again from its first row.")
        loader.hides_skipped = old_versions.restarts_its_count()
        if self._groups:  # the trainer counts its batches to know when to generate, and would start from 0
            self._trainer._step = loader.resume_at[1]
        epoch, base = loader.resume_at[0], base_loader(loader.loader)
        if epoch and getattr(base, "persistent_workers", False) and base.generator is None:
            # An unbroken run seeds such workers only once, so seeding them now must not move the global generator.
            base.generator = torch.Generator().manual_seed(args.seed + epoch)

    def size_loader(self) -> None:
        """Choose the workers and the prefetch depth, where the user left them unset."""
        if isinstance(self.loader, MapStyleLoader) and not self._groups:  # its workers read nothing
            passes = math.ceil(self._grouping.passes or self.plan.accumulation)
            autosize.size_loader(self.loader, self._world, self._unset, passes)

    def balance_steps(self) -> None:
        """Switch `balance_steps` on if it applies. Call it after `resume` and `size_loader`."""
        self._balance = balance_setup.switch_on(
            self._trainer, self._session, self._framework, self.loader, self.plan, self._grouping
        )

    def describe(self) -> list[str]:
        """Return the plan as lines for the console."""
        loader, summary = self.loader, self._lifecycle.training.preprocessing
        if not isinstance(loader, MapStyleLoader) or summary is None:
            return (summary.describe(None) if summary else []) + self.plan.describe() + self._balance.describe()
        size = len(loader.collator.samples.dataset)
        repeats = self.loss_kind != "tokens" and not loader.collator.drops_repeats
        lines = summary.describe(size) + self._media_lines + self.plan.describe(padding_repeats=repeats)
        if self.copies > 1:
            lines.append(f"{self.copies} processes share each rank's batches (sequence or tensor parallelism)")
        return lines + self._grouping.describe() + self._balance.describe()

    def as_dict(self) -> Record:
        """Return the plan as it is stored in the logs and in checkpoints."""
        record = {**self.plan.as_dict(), "balance": self._balance.as_dict(), "text": self.describe()}
        record["grouping"] = self._grouping.as_dict()
        record["can_fit_videos"] = self._framework.can_fit_videos(self._session.settings)
        if summary := self._lifecycle.training.preprocessing:
            record.update(rows_in_files=summary.in_files, rows=summary.kept, removed=summary.dropped)
        return record

    def begin(self, state: TrainerState, control: TrainerControl, counted_by_trainer: int | None) -> None:
        """Raise ScheduleError unless the trainer has counted as many steps as the plan."""
        if state.global_step:  # a resumed run takes this from its checkpoint
            self.progress.plan = dataclasses.replace(self.progress.plan, save_steps=state.save_steps or 0)
        expected = dataclasses.replace(self.plan, added_steps=0).scheduled_steps
        if counted_by_trainer != expected:
            raise ScheduleError(
                f"The trainer would run {counted_by_trainer} steps, but its loader and arguments come to {expected}. "
                "Install a version from trainfeed's support table (`trainfeed doctor`)."
            )
        if state.global_step >= self.plan.total_steps:  # the loop would take one more step before it looks
            self.loader.is_finished = control.should_training_stop = True

    def admit(self, fetched: FetchedBatches, step: int, error: TrainfeedError | None) -> StepBatches:
        """Record the batches of `step` before they are trained. If any rank has an `error`, all raise one."""
        loader, lifecycle, resumption = self.loader, self._lifecycle, self.progress.resumption
        step_batches = lifecycle.exchange(
            fetched.metadata, fetched.waited_s, self._world.rank % self.copies == 0, error
        )
        if not fetched.metadata:
            return step_batches
        if self._counted_epoch is None and resumption and loader.resume_at and loader.resume_at[0] == loader.epoch:
            lifecycle.note(resumption.events, loader.epoch + 1, step)
        elif self._counted_epoch != loader.epoch:
            lifecycle.begin_epoch()
        self._counted_epoch = loader.epoch
        lifecycle.admit(step_batches, loader.epoch + 1, step)
        if isinstance(loader, MapStyleLoader) and loader.position == loader.batches:
            reason = self._groups.why_dropped if self._groups else None
            lifecycle.note(rows_left_out(loader, reason), loader.epoch + 1, step)
        return step_batches

    def end_step(self, state: TrainerState, control: TrainerControl) -> None:
        """Correct the trainer's epoch number after a resume, and ask for a save if the plan has one here."""
        loader, plan = self.loader, self.plan
        self._epoch_has_steps = True
        self.rewind = loader.bookmark()
        if loader.hides_skipped and loader.batches:
            state.epoch = loader.epoch + loader.position / loader.batches
        elif loader.epoch_offset:
            state.epoch += loader.epoch_offset
        saves_anyway = plan.save_strategy == "epoch" and plan.ends_epoch(state.global_step)
        if plan.is_epoch_multiple(state.global_step) and not saves_anyway:
            control.should_save = True

    def end_epoch(self, state: TrainerState, control: TrainerControl) -> None:
        """Write the totals of the epoch, if it had any steps."""
        self._stop_was_requested |= control.should_epoch_stop
        loader = self.loader
        if self._epoch_has_steps:
            is_complete = loader.position == loader.batches
            if loader.batches is None:
                is_complete = loader.has_ended if isinstance(loader, StreamLoader) else not control.should_training_stop
            has_each_once = isinstance(loader, MapStyleLoader) and loader.slots.draws_each_once()
            expected = self._data.row_ids.ids if self._data and has_each_once else None
            self._lifecycle.end_epoch(loader.epoch + 1, state.global_step, is_complete, expected)
        self._epoch_has_steps = False

    def end(self, state: TrainerState, control: TrainerControl) -> None:
        """Raise ScheduleError if training ended before its last planned step, and nothing asked it to."""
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

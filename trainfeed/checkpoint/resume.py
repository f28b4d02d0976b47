"""Records in a checkpoint how far the Trainer's run has come, and works out where a resume continues."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from trainfeed.checkpoint.data_state import DataState, Match
from trainfeed.loader.loaders import MapStyleLoader, TrackedLoader
from trainfeed.loader.sampler import OrderSpec, ResumePoint, Seeds
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_ids import Ids
from trainfeed.rows.totals import EpochTotals
from trainfeed.runtime import console, upgrade
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original, Patches, wrapped
from trainfeed.schedule.layout import Curve, Geometry, ceil_div, unpack_counts
from trainfeed.schedule.plan import Plan
from trainfeed.streaming.stream_loader import StreamLoader

_REPORTED_CHANGES = {
    "samples": "the number of samples",
    "ranks": "the number of ranks",
    "batch_size": "the batch size",
    "accumulation": "gradient accumulation",
    "drop_last": "drop_last",
}
_UNKNOWN = "In epoch {}, some rows may be trained twice and others not at all. Its totals count from here."


@dataclass
class Resumption:
    """The facts about a resume that the rest of the run needs."""

    lines: list[str]  # to tell the user
    done_rows: Ids | None = None  # None if they are not known
    starts_epoch: bool = False
    is_same_data: bool = False
    events: list[RowEvent] = dataclasses.field(default_factory=list)
    skipped_rows: Ids | None = None  # those of `done_rows` that were skipped, if known
    edited: list[str] = dataclasses.field(default_factory=list)  # the names of the data sets that have changed


class Progress:
    """Saves and restores the run's position. It owns the plan, which shifts on a resume with another global batch."""

    def __init__(self, plan: Plan, loader: TrackedLoader, data: DataState | None, totals: EpochTotals, seeds: Seeds):
        self.plan = plan
        self.curve = plan.curve
        self.resumption: Resumption | None = None
        self.restarts_epoch = False  # `ignore_data_skip`
        self.parts = 1  # that the loop gets of each of the loader's batches
        self.splits_rows = False  # as pre-training's packing does
        self.in_groups = False  # the loader repeats each prompt for its generations, as in GRPO
        self._loader, self._data, self._seeds, self._totals = loader, data, seeds, totals

    def state_dict(self) -> Record:
        loader, plan = self._loader, self.plan
        ends_epoch = loader.position == loader.batches
        record = {"ends_epoch": ends_epoch, "seed": list(self._seeds), "dataset": None, "order_state": None}
        record.update(loader.state_dict())
        if self.in_groups:  # "plan" counts in generations
            record["loader_plan"] = plan.as_dict()
        if isinstance(loader, MapStyleLoader) and self._data and self.curve:
            if ends_epoch:
                record.update(self._data.record(np.zeros(len(self._data.row_ids), np.int64), {}, []))
            else:
                done = loader.slots.done(loader.position)
                record.update(self._data.record(done, loader.slots.partly_done, self._totals.known_skipped_rows))
            record["order_state"] = loader.slots.generator_state(mid_epoch=not ends_epoch)
            record["order_geometry"] = dataclasses.asdict(loader.slots.order_geometry or plan.geometry)
            record["curve"] = dataclasses.asdict(self.curve)
        return record

    def load_state_dict(self, state: Record) -> None:
        state = upgrade.checkpoint_position(state)
        loader, old, step = self._loader, state["plan"], state["step"]
        new = self.plan.as_dict()
        changes = [
            f"{label} from {old[key]} to {new[key]}" for key, label in _REPORTED_CHANGES.items() if old[key] != new[key]
        ]
        if Seeds(*state["seed"]) != self._seeds:
            changes.append("the seed")
        if isinstance(loader, MapStyleLoader) and self._data and old["samples"]:
            match = self._data.match(state)
            if not match.is_same_data and old["samples"] == new["samples"]:
                changes.append("the dataset's rows or their order")
            self.resumption = self._shard_the_rest(loader, self._data, state, match)
        elif loader.batches is None:
            self.resumption = self._continue_stream(state, bool(changes))
        else:
            self.resumption = self._count_steps(step, state["epoch"], is_unchanged=not changes)
        if changes:
            self.resumption.lines.insert(0, f"Changed since the checkpoint: {'; '.join(changes)}.")

    def resume_without_state(self, step: int, epoch: float | None) -> None:
        """Resume from a checkpoint that was made without trainfeed."""
        self.resumption = self._count_steps(step, epoch, is_unchanged=False)
        line = "The checkpoint was made without trainfeed, so changes to the batch or the data cannot be seen."
        self.resumption.lines.insert(0, line)

    def _start_at(self, step: int, epoch: int, steps_done: int, trained_again: int | None) -> None:
        """Set where the plan and the loader start, and move the run's last step by the offset of its step numbers.

        `trained_again` steps, spent by `ignore_data_skip`, are not added. With None, it ends where the trainer would.
        """
        offset = 0
        if self.plan.steps_per_epoch:
            offset = step - epoch * self.plan.steps_per_epoch - steps_done
        added = 0 if trained_again is None else offset - trained_again
        self.plan = dataclasses.replace(self.plan, resumed_step=step, step_offset=offset, added_steps=added)
        self._loader.resume_at = epoch, steps_done * self.plan.accumulation // self.parts

    def _count_steps(self, step: int, saved_epoch: float | None, is_unchanged: bool) -> Resumption:
        """Find the position from the step number, as the trainer does. This is the fallback when rows are not known."""
        plan, loader = self.plan, self._loader
        epoch, steps_done = divmod(step, plan.steps_per_epoch or plan.scheduled_steps)
        steps_done = 0 if self.restarts_epoch else steps_done
        self._start_at(step, epoch, steps_done, None)
        lines = []
        if plan.batches and saved_epoch is not None and not self.restarts_epoch:
            now = epoch + steps_done * plan.accumulation / plan.batches
            if abs(now - saved_epoch) > 1e-6:
                move = f"from epoch {saved_epoch:.4g} to epoch {now:.4g}"
                lines.append(f"The trainer counts in steps, so the position moves {move}.")
                if steps_done:
                    lines.append(_UNKNOWN.format(epoch + 1))
        if isinstance(loader, MapStyleLoader):
            loader.slots.resumed = ResumePoint(epoch, steps_done * plan.step_samples, None)
        return Resumption(lines, starts_epoch=not steps_done, is_same_data=is_unchanged)

    def _continue_stream(self, state: Record, has_changed: bool) -> Resumption:
        loader, (epoch, position) = self._loader, state["position"]
        is_exact = not has_changed
        if isinstance(loader, StreamLoader):
            knows_place = loader.load_state_dict(state, self.plan.batch_size)
            if state["stream"]:
                is_exact = knows_place and Seeds(*state["seed"]) == self._seeds
                if state["stream"]["ended"]:
                    epoch, position = epoch + 1, 0
        position = 0 if self.restarts_epoch else position
        self.plan = dataclasses.replace(self.plan, resumed_step=state["step"])
        loader.epoch_offset = epoch - state["step"] // self.plan.scheduled_steps
        loader.resume_at = epoch, position
        lines = []
        if position and not is_exact:
            lines.append("The stream's order may have changed, so some of its rows may be trained twice, or missed.")
        return Resumption(lines, starts_epoch=not position, is_same_data=is_exact)

    def _shard_the_rest(self, loader: MapStyleLoader, data: DataState, state: Record, match: Match) -> Resumption:
        old, layout, step = state["plan"], loader.slots.layout, state["step"]
        then = Geometry(old["ranks"], old["batch_size"], old["accumulation"])
        keeps_batch = then.step_samples == self.plan.step_samples
        if keeps_batch:
            loader.slots.order_geometry = Geometry(**state["order_geometry"])
        epoch, position = state["position"]
        result = Resumption([], is_same_data=match.is_same_data, edited=match.edited)

        if position == old["batches"]:
            start = ResumePoint(epoch + 1, 0, None)
        elif self.restarts_epoch:
            start = ResumePoint(epoch, 0, None)
        else:
            start = self._what_is_done(loader, state, match, result)
        if start.samples >= layout.samples - layout.dropped:
            start = ResumePoint(start.epoch + 1, 0, None)
        if Seeds(*state["seed"]) == self._seeds:
            start = dataclasses.replace(start, generator_state=state["order_state"])
        loader.slots.resumed = start
        result.starts_epoch = not start.samples and not start.in_packs
        if start.counts is not None and match.is_exact:
            counts = np.minimum(start.counts, 1) if loader.slots.repeats_in_groups else start.counts
            result.done_rows, result.skipped_rows = data.rows_in(counts, start.in_packs), match.skipped

        keeps_steps = keeps_batch and old["steps_per_epoch"] == self.plan.steps_per_epoch
        steps_done = start.samples // self.plan.step_samples
        trained_again = 0
        if keeps_steps:
            trained_again = old["step_offset"] - old["added_steps"]
            if self.restarts_epoch and start.epoch == epoch:
                trained_again += position // then.accumulation
        self._start_at(step, start.epoch, steps_done, trained_again)
        self.curve = Curve(**state["curve"])
        if not keeps_steps:
            result.lines.append(self._describe_new_steps(start))
        return result

    def _what_is_done(self, loader: MapStyleLoader, state: Record, match: Match, result: Resumption) -> ResumePoint:
        """Return the resume point of a checkpoint from the middle of an epoch."""
        old, layout, (epoch, position) = state["plan"], loader.slots.layout, state["position"]
        then = Geometry(old["ranks"], old["batch_size"], old["accumulation"])
        reached = position * then.ranks * then.batch_size
        is_unchanged = match.is_same_data and then == self.plan.geometry and Seeds(*state["seed"]) == self._seeds
        # A prompt's generations must stay together, so GRPO's order cannot be rearranged.
        if (self.in_groups and not is_unchanged) or (match.done is None and not match.is_same_data):
            result.lines.append(_UNKNOWN.format(epoch + 1))
            full_steps = reached * layout.samples // old["samples"] // self.plan.step_samples
            return ResumePoint(epoch, full_steps * self.plan.step_samples, None)

        if self.in_groups and match.done is not None:  # for the same reason, skipped rows wait for the next epoch
            match.done, match.skipped = unpack_counts(state["done"], len(match.done)), None
        done = match.done
        if done is None:
            order = loader.slots.earlier_order(epoch, OrderSpec(then, Seeds(*state["seed"])), state["order_state"])
            done = np.bincount(order[:reached], minlength=len(loader.collator.samples.dataset))
            result.lines.append(
                "The checkpoint does not list its rows, so they are drawn again from its seed. "
                "That holds if shuffling is set as it was."
            )
        if match.edited and not match.by_number:
            missing = f" Trained rows that were not found: {match.missing:,}." if match.missing else ""
            result.lines.append(
                f"{', '.join(map(repr, match.edited))} changed since the checkpoint, so rows are matched by their "
                f"content. New and edited rows train in this epoch.{missing}"
            )
        if match.by_number:
            names = ", ".join(map(repr, match.by_number))
            result.lines.append(f"{names} changed since the checkpoint, so rows can be matched only by their numbers.")
            result.lines.append(_UNKNOWN.format(epoch + 1))
        elif self.splits_rows and not match.is_same_data:
            match.is_exact = False
            result.lines.append(f"The blocks are cut differently now. {_UNKNOWN.format(epoch + 1)}")
        elif match.again:
            result.events = [RowEvent(row, "repeated", "packed anew after a resume") for row in match.again]
            result.lines.append(f"{count(len(match.again), 'row')} will be trained again, in packs that are new.")
        return ResumePoint(epoch, int(done.sum()), done, in_packs=match.in_packs)

    def _describe_new_steps(self, start: ResumePoint) -> str:
        rest = f"The rest of epoch {start.epoch + 1} is split into new batches. " if start.samples else ""
        if self.plan.max_steps > 0:
            return f"{rest}The run ends at max_steps, which is now another epoch."
        end = f"The run ends at the same epoch, at step {self.plan.total_steps:,}"
        return f"{rest}{end}, and the learning rate keeps its curve."


class StepOffset:
    """Lets the Trainer, which finds its position from the step number, resume with another global batch.

    The Trainer is shown the step that it would be at if it had used this batch from the start. Then the true number is
    put back, so that steps, saves and logs keep rising. The learning rate stays on the earlier run's curve.
    """

    def __init__(self, trainer: transformers.Trainer, progress: Progress, loader: TrackedLoader, of_loop: Patches):
        """Start shifting, until `begin` is called or the patches `of_loop` are undone."""
        self._trainer, self._progress, self._loader = trainer, progress, loader
        plan = progress.plan
        self._curve = progress.curve if plan.max_steps <= 0 and progress.curve != plan.curve else None
        self.counted_by_trainer: int | None = None  # the steps that it would run by itself
        self._patches = wrapped(
            transformers.TrainerState, "load_from_json", plan.step_offset != 0 and self._load_shifted
        )
        of_loop.on_undo(self._patches.undo)

    def count(self, epochs: int, *values: Any) -> tuple[object, ...]:
        """Return the values of the trainer's `set_initial_training_values`, fitted to the resume."""
        *others, self.counted_by_trainer = values
        plan = self._progress.plan
        if plan.steps_per_epoch and plan.max_steps > 0:
            epochs = max(epochs, ceil_div(plan.max_steps - plan.step_offset, plan.steps_per_epoch))
        # The last is what the learning rate's schedule is built for.
        return epochs, *others, self._curve.span(plan.epochs) if self._curve else self.counted_by_trainer

    def _load_shifted(self, original: Original, /, *args: object) -> transformers.TrainerState:
        state = original(args[-1])
        state.global_step -= self._progress.plan.step_offset
        return state

    def begin(self, state: transformers.TrainerState) -> None:
        """Undo the patches, and put the true step numbers into the trainer's state."""
        plan = self._progress.plan
        self._patches.undo()
        state.max_steps = plan.scheduled_steps
        if plan.resumed_step:
            state.global_step = self._trainer._globalstep_last_logged = plan.resumed_step
            state.train_batch_size = self._trainer._train_batch_size
        if self._curve and not self._move_schedule(None):
            name = type(self._trainer.lr_scheduler).__name__
            console.say(f"{name} cannot be moved along its curve, so it goes on by one step for each step.")
            self._curve = None

    def end_step(self) -> None:
        """Move the learning rate to the point of its curve that matches the samples done."""
        loader = self._loader
        if self._curve and isinstance(loader, MapStyleLoader):
            layout = loader.slots.layout
            share = loader.slots.samples_done(loader.position) / (layout.samples - layout.dropped)
            self._move_schedule(
                min(self._curve.point(loader.epoch, share), self._curve.span(self._progress.plan.epochs))
            )

    def _move_schedule(self, point: float | None) -> bool:
        """Set the schedule's counter to `point`, which may be a fraction. Return whether this schedule allows that."""
        schedule = getattr(self._trainer.lr_scheduler, "scheduler", self._trainer.lr_scheduler)  # under accelerate's
        if isinstance(schedule, LambdaLR):
            counter = "last_epoch"
        elif hasattr(schedule, "last_batch_iteration"):  # DeepSpeed's, which count from -1
            counter, point = "last_batch_iteration", None if point is None else point - 1
        else:
            return isinstance(schedule, ReduceLROnPlateau)  # it has no curve
        if point is not None:
            setattr(schedule, counter, point - 1)
            schedule.step()
        return True

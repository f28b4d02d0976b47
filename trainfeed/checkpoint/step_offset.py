"""Lets the Trainer, which finds its position from the step number, resume with another global batch.

The Trainer is shown the step that it would be at if it had used this batch from the start. Once it has found its
position, the true number is put back, so that the numbers of steps, saves and logs keep rising.
"""

import transformers
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from trainfeed.checkpoint.resume import Progress
from trainfeed.loader.loaders import MapStyleLoader, TrackedLoader
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches
from trainfeed.schedule.layout import ceil_div


class StepOffset:
    """Shifts the step number while the loop starts, and keeps the learning rate on the earlier run's curve."""

    def __init__(self, trainer: transformers.Trainer, progress: Progress, loader: TrackedLoader) -> None:
        self._trainer, self._progress, self._loader = trainer, progress, loader
        plan = progress.plan
        self._curve = progress.curve if plan.max_steps <= 0 and progress.curve != plan.curve else None
        self.counted_by_trainer: int | None = None  # the steps that it would run by itself
        self._patches = Patches()

    def __enter__(self) -> "StepOffset":
        self._patches.wrap(self._trainer, "set_initial_training_values", self._count)
        if self._progress.plan.step_offset:
            self._patches.wrap(transformers.TrainerState, "load_from_json", self._load_shifted)
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()

    def _count(self, original: Original, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        epochs, *others, self.counted_by_trainer = original(*args, **kwargs)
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

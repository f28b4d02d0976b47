"""Attaches trainfeed to a trainer: through `attach` in a script, or through an adapter's session in a framework."""

import functools
import inspect
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import Trainer, TrainingArguments

from trainfeed.checkpoint import atomic, guards
from trainfeed.errors import HookError
from trainfeed.loader import autosize
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Step
from trainfeed.settings import TRAINER_SETTINGS, Settings
from trainfeed.trainer import stopping
from trainfeed.trainer.patches import KEY, AttachSession, TrainerPatches


def attach(trainer: Trainer, **settings: object) -> None:
    """Give a trainer the plan, the ledger, epoch saves, timing and the report, and switch the video reader on.

    Args:
        trainer: A `transformers.Trainer` or a subclass, before its `train` is called. Attaching again replaces the
            settings.
        **settings: Those of `Settings`, by name. They win over any `TRAINFEED_<NAME>` variables. `tune_loader`
            applies only if it is passed.

    Raises:
        TypeError: `trainer` is not a `transformers.Trainer`.
        SettingsError: A setting is unknown or invalid, or cannot apply.
        HookError: The trainer has a loop of its own, or transformers is too old.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach needs a transformers.Trainer; got {type(trainer).__name__}.")
    if "PPO" in type(trainer).__name__ or _has_own_loop(trainer):
        raise HookError(f"trainfeed cannot attach to {type(trainer).__name__}, which has a training loop of its own.")
    loaded = Settings.load(settings)
    # Here the default of 0 workers looks the same as a choice, and a user's collator may not survive a fork.
    asked = "tune_loader" in loaded.given and not trainer.args.dataloader_num_workers
    framework = Framework(unset=(autosize.WORKERS, autosize.PREFETCH) if asked else ())
    adapter = FrameworkSession.find()
    if not (adapter and adapter.settings.fit_videos):
        loaded.refuse(["fit_videos"], "attach does not reach the code that makes the tokens")
    detach(trainer)
    session = AttachSession.open_alone(loaded)
    session.announce(type(trainer).__name__)
    TrainerPatches(trainer, session, _framework_of(trainer) or framework, adapter.late_writers if adapter else ())


def detach(trainer: Trainer) -> None:
    """Undo `attach`, and nothing else: a framework's run that has trainfeed on keeps it.

    Args:
        trainer: One that was given to `attach`. Any other is left alone.
    """
    if patched := vars(trainer).get(KEY):
        patched.undo()


class FrameworkSession(ReadingSession):
    """An adapter's session. In the main process, it knows the run's framework."""

    framework: Framework
    late_writers: tuple[type, ...] = ()  # the framework's callbacks that add files to a checkpoint in `on_save`
    _knows_loop = False  # whether it has reported a loop that we do not support

    def ranks_so_far(self, args: TrainingArguments) -> World:
        """Return the ranks (a collective), or this process alone if the process group has not started yet."""
        return self.join(args.ddp_timeout) if torch.distributed.is_initialized() else World()

    def before_model_loads(self, args: TrainingArguments) -> None:
        """Lock output_dir, and make `args.resume_from_checkpoint` a complete one or none. This is a collective."""
        if self.settings.save_on_signal:
            stopping.refuse_conflicts(args)
        if why := self.framework.why_no_grouping(args, self.settings):
            self.settings.refuse(["group_by_video"], why)
        world = self.ranks_so_far(args)
        guards.lock_output_dir(self.patches, args.output_dir, world)
        args.resume_from_checkpoint = atomic.resolve(args.resume_from_checkpoint, args.output_dir, world)
        guards.check_resume(args, world)

    def attach_to_every_trainer(self, around_train: Step = None) -> None:
        """Attach to each trainer when it is first used. If an optimizer steps before that, report an unknown loop."""

        def on_step(*_: object) -> None:
            if not self._knows_loop:
                self.report_own_loop("this backend")

        def on_first_use(trains: bool, original: Original, trainer: Trainer, /, *args: Any, **kwargs: Any) -> object:
            if trains:
                self.hooks.before_training(trainer)
            if not _has_own_loop(trainer):
                if trains or not trainer.args.do_train:
                    hook.remove()
                if KEY not in vars(trainer):
                    self.patches.on_undo(TrainerPatches(trainer, self, self.framework, self.late_writers).patches.undo)
            elif not self._knows_loop:
                self.report_own_loop(type(trainer).__name__)
            return original(trainer, *args, **kwargs)

        hook = register_optimizer_step_pre_hook(on_step)
        self.patches.on_undo(hook.remove)
        self.patches.wrap(Trainer, "train", around_train, functools.partial(on_first_use, True))
        for name in ("evaluate", "predict"):
            self.patches.wrap(Trainer, name, functools.partial(on_first_use, False))

    def report_own_loop(self, name: str) -> None:
        """Say that the run has a training loop that we do not support, or end the run if a setting needs ours."""
        self._knows_loop = True
        self.settings.refuse([*TRAINER_SETTINGS, "fit_videos"], f"{name} has a training loop of its own")
        console.say(f"This run gets no plan, ledger, timing or video check, because {name} has a loop of its own.")
        self.print_bad_rows()

    def print_bad_rows(self) -> None:
        """Print the bad rows that preprocessing dropped, for a loop that keeps no ledger."""
        provenance = self.framework.provenance
        console.say(*(f"Dropped: {provenance.catalog.describe(event)}" for event in provenance.events if event.bad))


def _has_own_loop(trainer: Trainer) -> bool:
    """Return whether a subclass has a loop that neither calls the Trainer's nor fetches batches in the same way."""
    loop = inspect.unwrap(type(trainer)._inner_training_loop)
    is_stock = loop is inspect.unwrap(Trainer._inner_training_loop)
    stock_parts = {"_inner_training_loop", "_run_epoch", "get_batch_samples"}
    return not is_stock and stock_parts.isdisjoint(loop.__code__.co_names)


def _framework_of(trainer: Trainer) -> Framework | None:
    """Return the framework that made the trainer's data, if this is inside a run that has trainfeed on."""
    session = FrameworkSession.find()
    if session and session.framework.provenance.knows(session.framework.samples(trainer.train_dataset).base):
        return session.framework
    return None

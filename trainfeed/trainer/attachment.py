"""Attaches trainfeed to a trainer: through `attach` in a script, or through an adapter's session in a framework."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import Trainer, TrainingArguments

from trainfeed.checkpoint import atomic, engines, output_lock
from trainfeed.checkpoint.saving import AtomicSaver
from trainfeed.errors import HookError
from trainfeed.loader import autosize
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.settings import TRAINER_SETTINGS, Settings
from trainfeed.trainer import old_versions, patch_embedding, stopping
from trainfeed.trainer.callback import TrainfeedCallback
from trainfeed.trainer.evaluation import Evaluation
from trainfeed.trainer.video_guard import VideoGuard

_KEY = "_trainfeed"


class _AttachSession(ReadingSession):
    """The session of `attach`. At most one is open: that of the trainer which was last attached or used."""


def attach(trainer: Trainer, **settings: object) -> None:
    """Give a trainer the plan, the ledger, epoch saves, timing and the report, and switch the video reader on.

    Args:
        trainer: A `transformers.Trainer` or a subclass, before its `train` is called. Attaching again replaces the
            settings.
        **settings: Those of `Settings`, by name. They win over any TRAINFEED_<NAME> variables. `tune_loader` applies
            only if it is passed.

    Raises:
        TypeError: `trainer` is not a `transformers.Trainer`.
        SettingsError: A setting is unknown or invalid, or cannot apply.
        HookError: The trainer has a loop of its own, or transformers is too old.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach needs a transformers.Trainer; got {type(trainer).__name__}.")
    if "PPO" in type(trainer).__name__ or _has_own_loop(trainer):
        raise HookError(f"trainfeed cannot attach to {type(trainer).__name__}, which has a training loop of its own.")
    loaded = Settings.load(settings)
    # Here the default of 0 workers cannot be told from a choice, and a user's collator may not survive a fork.
    asked = "tune_loader" in loaded.given and not trainer.args.dataloader_num_workers
    framework = Framework(unset=(autosize.WORKERS, autosize.PREFETCH) if asked else ())
    adapter = FrameworkSession.find()
    if not (adapter and adapter.settings.fit_videos):
        loaded.refuse(["fit_videos"], "attach does not reach the code that makes the tokens")
    detach(trainer)
    session = _open_own_session(loaded)
    session.announce(type(trainer).__name__)
    Attachment(trainer, session, _framework_of(trainer) or framework)


def detach(trainer: Trainer) -> None:
    """Undo `attach`, and nothing else: a framework's run that has trainfeed on keeps it.

    Args:
        trainer: One that was given to `attach`. Any other is left alone.
    """
    if attachment := vars(trainer).get(_KEY):
        attachment.detach()


def _open_own_session(settings: Settings) -> Session:
    if earlier := _AttachSession.find():
        earlier.close()
    return _AttachSession(settings).open()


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
        world = self.ranks_so_far(args)
        output_lock.hold(self.patches, args.output_dir, world)
        args.resume_from_checkpoint = atomic.resolve(args.resume_from_checkpoint, args.output_dir, world)
        engines.check_resume(args, world)

    def attach_to_every_trainer(self) -> None:
        """Attach to each trainer when it is first used. If an optimizer steps before that, report an unknown loop."""

        def on_step(*_: object) -> None:
            if not self._knows_loop:
                self.tell_of_own_loop("this backend")

        def on_first_use(trains: bool, original: Original, trainer: Trainer, /, *args: Any, **kwargs: Any) -> object:
            if not _has_own_loop(trainer):
                if trains or not trainer.args.do_train:
                    hook.remove()
                if _KEY not in vars(trainer):
                    self.patches.on_undo(Attachment(trainer, self, self.framework).patches.undo)
            elif not self._knows_loop:
                self.tell_of_own_loop(type(trainer).__name__)
            return original(trainer, *args, **kwargs)

        hook = register_optimizer_step_pre_hook(on_step)
        self.patches.on_undo(hook.remove)
        for name in ("train", "evaluate", "predict"):
            self.patches.wrap(transformers.Trainer, name, functools.partial(on_first_use, name == "train"))

    def tell_of_own_loop(self, name: str) -> None:
        """Say that the run has a training loop that we do not support, or end the run if a setting needs ours."""
        self._knows_loop = True
        self.settings.refuse([*TRAINER_SETTINGS, "fit_videos"], f"{name} has a training loop of its own")
        console.say(f"This run gets no plan, ledger, timing or video check, because {name} has a loop of its own.")
        self.tell_of_bad_rows()

    def tell_of_bad_rows(self) -> None:
        """Print the bad rows that preprocessing dropped, for a loop that keeps no ledger."""
        provenance = self.framework.provenance
        console.say(*(f"Dropped: {provenance.catalog.describe(event)}" for event in provenance.events if event.bad))


def _has_own_loop(trainer: Trainer) -> bool:
    """Return whether a subclass has a loop that neither calls the Trainer's nor fetches batches in the same way."""
    loop = inspect.unwrap(type(trainer)._inner_training_loop)
    is_stock = loop is inspect.unwrap(Trainer._inner_training_loop)
    return not is_stock and {"_inner_training_loop", "_run_epoch", "get_batch_samples"}.isdisjoint(
        loop.__code__.co_names
    )


def _framework_of(trainer: Trainer) -> Framework | None:
    """Return the framework that made the trainer's data, if this is inside a run that has trainfeed on."""
    session = FrameworkSession.find()
    if session and session.framework.provenance.knows(session.framework.samples(trainer.train_dataset).base):
        return session.framework
    return None


class Attachment:
    """Holds trainfeed's patches on one trainer. The trainer keeps this object alive."""

    def __init__(self, trainer: Trainer, session: Session, framework: Framework) -> None:
        self._trainer, self._session, self._framework = trainer, session, framework
        self._evaluation = Evaluation(trainer, self._session_in_force, framework)
        self._guard = VideoGuard(trainer, self._session_in_force, framework)
        self.patches = Patches()
        try:
            self._install(session.settings)
        except BaseException:
            self.detach()
            raise

    def _install(self, settings: Settings) -> None:
        trainer, patches = self._trainer, self.patches
        if settings.save_on_signal:
            stopping.refuse_conflicts(trainer.args)
        old_versions.install(patches, trainer)
        patches.set(trainer, _KEY, self)
        patches.wrap(trainer, "train", self._resume_from_complete)
        patches.wrap(trainer, "_inner_training_loop", self._train)
        patches.wrap(trainer, "evaluation_loop", self._guard.evaluate)  # first, so that it gets the loop's own loader
        self._evaluation.install(patches)
        if settings.drop_last is not None and self._framework.loss_kind_of(trainer) != "groups":
            patches.replace(trainer.args, "dataloader_drop_last", settings.drop_last)
        elif settings.drop_last is False:
            console.say(
                "drop_last: false does not apply to GRPO or GKD, which need full rounds. The plan says what is dropped."
            )
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:
                patch_embedding.apply(patches, model, settings.linear_patch_embedding)

    def detach(self) -> None:
        """Leave the trainer, its model and the libraries as `attach` found them."""
        self.patches.undo()
        if isinstance(self._session, _AttachSession):
            self._session.close()

    def _session_in_force(self) -> Session:
        """Return the open session, with its ranks joined. The first call is a collective."""
        if not self._session.is_open:  # another trainer has been attached since, perhaps with other settings
            self._session = _open_own_session(self._session.settings)
        self._session.join(self._trainer.args.ddp_timeout)
        return self._session

    def _resume_from_complete(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        def resolve(asked: str | bool) -> str | bool | None:
            return atomic.resolve(asked, self._trainer.args.output_dir, self._session_in_force().world)

        if args and args[0]:
            args = (resolve(args[0]), *args[1:])
        elif kwargs.get("resume_from_checkpoint"):
            kwargs["resume_from_checkpoint"] = resolve(kwargs["resume_from_checkpoint"])
        return original(*args, **kwargs)

    def _train(self, original: Original, /, batch_size: int | None = None, **kwargs: object) -> object:
        trainer, resumed = self._trainer, kwargs.get("resume_from_checkpoint")
        if resumed and not trainer.args.auto_find_batch_size:
            # Before version 5, the trainer keeps the checkpoint's batch size, whatever its arguments say.
            batch_size = trainer._train_batch_size = trainer.args.train_batch_size
        checkpoint = Path(str(resumed)) if resumed else None
        trainer_callback = TrainfeedCallback(
            trainer, self._session_in_force(), self._framework, checkpoint, self._evaluation
        )
        self._evaluation.follow(trainer_callback.lifecycle, is_training=True)
        try:
            with self._bound(trainer_callback):
                return original(batch_size, **kwargs)
        finally:
            self._evaluation.follow(trainer_callback.lifecycle, is_training=False)

    @contextmanager
    def _bound(self, trainer_callback: TrainfeedCallback) -> Iterator[None]:
        trainer, world, adapter = self._trainer, trainer_callback.lifecycle.world, FrameworkSession.find()
        listening = stopping.listening(world) if self._session.settings.save_on_signal else nullcontext()
        with (
            listening as listener,
            self._guard.training(trainer_callback),
            trainer_callback.bound(),
            Patches() as patches,
        ):
            patches.wrap(trainer, "training_step", self._session.share_reads)
            saving = AtomicSaver(trainer, world)
            saving.install(patches, adapter.late_writers if adapter else ())
            stop = stopping.SaveBeforeStop(trainer, trainer_callback.lifecycle, listener, saving)
            stop.install(patches)
            with stop.saving_before_an_error(trainer_callback.rewind):
                yield

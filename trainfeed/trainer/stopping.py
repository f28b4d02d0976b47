"""Saves what a run has trained before trainfeed stops it, whether for an error or for a signal (`save_on_signal`)."""

import functools
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainfeed.checkpoint.saving import AtomicSaver
from trainfeed.errors import SettingsError, Stopped, TrainfeedError
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original
from trainfeed.runtime.signals import SignalListener
from trainfeed.trainer.lifecycle import Lifecycle

_CONFLICTS = {
    "save_only_model": "a checkpoint without the optimizer cannot continue the run",
    "enable_jit_checkpoint": "both would handle SIGTERM",
    "use_flash_ckpt": "its checkpoints are written in the background",
}


def refuse_conflicts(args: TrainingArguments) -> None:
    """Raise SettingsError if an argument of the trainer cannot work with `save_on_signal`."""
    for name, because in _CONFLICTS.items():
        if getattr(args, name, False):
            raise SettingsError(f"save_on_signal cannot apply with {name}, because {because}. Remove one of the two.")


@contextmanager
def listening(world: World) -> Iterator[SignalListener]:
    """Listen for signals in this block, which must cover all that a stopped run still has to write."""
    with SignalListener() as listener:
        try:
            yield listener
        except Stopped:
            world.all_gather_floats([0])  # once one rank has exited, torchrun ends the others
            raise


class SaveBeforeStop(TrainerCallback):
    """Looks for a signal once a step, after the step's own evaluation and save, so that a resume misses neither."""

    def __init__(
        self, trainer: Trainer, lifecycle: Lifecycle, listener: SignalListener | None, saving: AtomicSaver
    ) -> None:
        self._trainer, self._lifecycle, self._listener, self._saving = trainer, lifecycle, listener, saving
        self._has_to_ask = self._has_trained = False
        self._waits_for_epoch_end = False
        self._log_save_evaluate: Callable[[], object] | None = None  # the loop's latest call, with its arguments

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._has_to_ask = self._has_trained = True
        self._waits_for_epoch_end = float(state.epoch or 0).is_integer()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._waits_for_epoch_end = False

    @contextmanager
    def saving_before_an_error(self, rewind: Callable[[], None]) -> Iterator[None]:
        """Save if an error ends the loop on all ranks. `rewind` moves the loader back to the last finished step."""
        try:
            yield
        except TrainfeedError as error:
            if self._lifecycle.is_stopping and self._has_trained:
                rewind()
                state = self._trainer.state
                if self._saving.last_step == state.global_step and self._saving.last_checkpoint:
                    self._lifecycle.save(self._saving.last_checkpoint, state.global_step, state.epoch)  # as stopped
                self._save("The run has to stop.")
                error.args = (f"{error}\nStep {state.global_step:,} is saved. {self._how_to_resume()}",)
            raise

    def _save(self, why: str) -> None:
        control, step = self._trainer.control, self._trainer.state.global_step
        if self._saving.last_step != step and self._log_save_evaluate:
            console.say(f"{why} Saving step {step:,}.")
            control.should_save, control.should_evaluate = True, False
            self._log_save_evaluate()

    def _how_to_resume(self) -> str:
        return f"Resume from {str(self._saving.last_checkpoint or self._trainer.args.output_dir)!r}."

    def stop_after(self, original: Original, /, *args: object, **kwargs: object) -> None:
        """Log, evaluate and save as usual. Then, if any rank has had a signal, save and raise `Stopped`."""
        self._log_save_evaluate = functools.partial(original, *args, **kwargs)
        self._log_save_evaluate()
        if not self._listener or not self._has_to_ask or self._waits_for_epoch_end:
            return
        self._has_to_ask = False
        trainer, step = self._trainer, self._trainer.state.global_step
        [received] = self._lifecycle.world.all_gather_floats([self._listener.received])
        ends_early = trainer.control.should_training_stop and step < trainer.state.max_steps  # a resume would go on
        if ends_early or not any(received):
            return
        number = signal.Signals(int(max(received)))
        self._save(f"{number.name} arrived.")
        resume = self._how_to_resume()
        message = f"Stopped by {number.name} after step {step:,} of {trainer.state.max_steps:,}. {resume}"
        console.say(message)
        raise Stopped(message, number)

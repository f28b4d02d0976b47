"""`save_on_signal`: the ranks agree that one of them was signalled, save at the same step, and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from trainfeed.errors import SettingsError, Stopped
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.signals import Listener
from trainfeed.runtime.world import World
from trainfeed.trainer.saving import Saving

_CONFLICTS = {
    "save_only_model": "a checkpoint without the optimizer cannot continue the run",
    "enable_jit_checkpoint": "both would handle SIGTERM",
    "use_flash_ckpt": "its checkpoints are written in the background",
}


def refuse_conflicts(args: TrainingArguments) -> None:
    for name, because in _CONFLICTS.items():
        if getattr(args, name, False):
            raise SettingsError(f"save_on_signal cannot apply with {name}, because {because}. Remove one of the two.")


@contextmanager
def listening(world: World) -> Iterator[Listener]:
    """Around all that a stopped run still has to write."""
    with Listener() as listener:
        try:
            yield listener
        except Stopped:
            world.numbers([0])  # once one rank has exited, torchrun ends the others
            raise


class Stopping(TrainerCallback):
    """Asks once a step, after the step's own evaluation and save, so that a resumed run misses neither."""

    def __init__(self, trainer: Trainer, world: World, listener: Listener, saving: Saving) -> None:
        self._trainer, self._world, self._listener, self._saving = trainer, world, listener, saving
        self._has_to_ask = False
        self._waits_for_epoch_end = False

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "_maybe_log_save_evaluate", self._stop_after)
        self._trainer.add_callback(self)
        patches.on_undo(lambda: self._trainer.remove_callback(self))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._has_to_ask = True
        self._waits_for_epoch_end = float(state.epoch or 0).is_integer()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._waits_for_epoch_end = False

    def _stop_after(self, original: Original, /, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        if not self._has_to_ask or self._waits_for_epoch_end:
            return
        self._has_to_ask = False
        trainer, step = self._trainer, self._trainer.state.global_step
        [received] = self._world.numbers([self._listener.received])
        ends_early = trainer.control.should_training_stop and step < trainer.state.max_steps  # a resume would go on
        if ends_early or not any(received):
            return
        number = signal.Signals(int(max(received)))
        if self._saving.last_step != step:
            console.say(f"{number.name} arrived. Saving step {step:,}.")
            trainer.control.should_save = True
            original(*args, **kwargs)
        message = (
            f"Stopped by {number.name} after step {step:,} of {trainer.state.max_steps:,}. "
            f"Resume from {str(self._saving.last_checkpoint)!r}."
        )
        console.say(message)
        raise Stopped(message, number)

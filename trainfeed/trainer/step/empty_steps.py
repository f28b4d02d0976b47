"""Skips a step of only fillers: it changes no weight or optimizer state and logs no loss. The schedule goes on."""

import torch
from transformers import Trainer

from trainfeed.loader.framework import LossKind
from trainfeed.loader.step_batches import StepBatches
from trainfeed.runtime.patching import Original, Patches, replaced


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class EmptySteps:
    """Skips the optimizer in such a step. With a zero gradient, weight decay and momentum would still move weights."""

    def __init__(self, trainer: Trainer, loss_kind: LossKind, of_loop: Patches) -> None:
        self._trainer, self._loss_kind = trainer, loss_kind
        self._is_empty = False
        self._count = 0
        self._for_one_step = Patches()
        of_loop.on_undo(self._for_one_step.undo)

    def begin_step(self, step_batches: StepBatches) -> None:
        """If the step has only fillers, switch off clipping and the optimizer until `end_step`."""
        self._is_empty = step_batches.is_zero_loss
        if not self._is_empty:
            return
        accelerator, patches = self._trainer.accelerator, self._for_one_step
        patches.replace(accelerator, "clip_grad_norm_", _do_nothing)  # fp16's scaler has nothing to unscale
        for name in ("_clip_grad_norm", "_get_grad_norm"):  # transformers 5.19 remembers the first gradients it sees
            if hasattr(self._trainer, name):
                patches.replace(self._trainer, name, _do_nothing)
        patches.replace(self._trainer.optimizer, "step", _do_nothing)
        # This would still describe the step before, and an overflow there would hold the schedule back twice.
        patches.replace(type(accelerator), "optimizer_step_was_skipped", False)

    def end_step(self) -> None:
        """After a skipped step, undo its patches, and leave it out of the logged loss."""
        if not self._is_empty:
            return
        self._for_one_step.undo()
        self._is_empty = False
        self._count += 1
        # DeepSpeed's engine names checkpoints by its own count, and may own the schedule.
        if self._trainer.is_deepspeed_enabled:
            engine = self._trainer.deepspeed
            engine.global_steps += 1
            if engine.lr_scheduler is not None:
                engine.lr_scheduler.step()
        # The logged loss is a mean over the steps since this one. Where that leaves none, nothing is logged.
        self._trainer._globalstep_last_logged += 1

    def train_batch(self, original: Original, /, *args: object, **kwargs: object) -> torch.Tensor:
        """Train a micro-batch. In a step of only fillers, return a loss of zero instead."""
        if not self._is_empty:
            return original(*args, **kwargs)
        if self._loss_kind == "groups":  # GRPO and GKD count their batches, to know when to generate
            with torch.no_grad(), replaced(self._trainer.accelerator, "backward", _do_nothing):
                original(*args, **kwargs)
        return torch.zeros((), device=self._trainer.args.device)

    def log(self, original: Original, /, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        """Log the values, with skipped steps left out of `train_loss`."""
        steps = self._trainer.state.global_step
        if "train_loss" in logs and 0 < self._count < steps:  # the whole run's mean
            logs["train_loss"] *= steps / (steps - self._count)
        return original(logs, *args, **kwargs)

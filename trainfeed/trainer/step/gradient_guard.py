"""Ends a run whose gradient is not finite, before a ruined model is saved."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from trainfeed.errors import TrainfeedError
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor.spans import HostCopy
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original
from trainfeed.trainer.lifecycle import Lifecycle

# Steps in a row whose update is skipped, as ms-swift does after a NaN. Loss scaling skips many to find its scale.
MAX_SKIPPED, MAX_SKIPPED_WITH_SCALING = 3, 100


class _LateNumber(HostCopy):
    """A number that is read a step later, so that the read costs no wait."""

    def __init__(self, value: torch.Tensor | float) -> None:
        super().__init__(_local(torch.as_tensor(value)).detach().sum())

    def is_finite(self) -> bool:
        return math.isfinite(self.wait())


@dataclass
class _Step:
    number: int
    indices: list[int]  # this rank's samples
    norm: _LateNumber
    loss: _LateNumber


class GradientGuard(TrainerCallback):
    """Reads each step's gradient norm late, and raises if the weights are not finite or too many steps are skipped."""

    def __init__(self, trainer: Trainer, lifecycle: Lifecycle) -> None:
        self._trainer, self._lifecycle = trainer, lifecycle
        self._indices: list[int] | None = None  # of the step under way, if it has a gradient
        self._losses: list[torch.Tensor] = []
        self._own_norm: torch.Tensor | float = 0.0
        self._unread: deque[_Step] = deque()
        self._streak: list[_Step] = []  # the latest steps, as far back as none was finite
        self._has_learned = False

    def begin_step(self, step_batches: StepBatches) -> None:
        """Check earlier steps (a collective). The latest stays unread, since the device may still be working on it."""
        indices = [index for metadata in step_batches.metadata for index in metadata.indices]
        self._indices = None if step_batches.is_zero_loss else indices
        self._losses = []
        while len(self._unread) > 1:
            self._judge(self._unread.popleft())

    def add_loss(self, loss: torch.Tensor) -> None:
        """Keep one micro-batch's loss, to check it with its step."""
        self._losses.append(loss.detach())

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, **__: object) -> None:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            norm = trainer.model_wrapped.get_global_grad_norm()
            self._own_norm = 0.0 if norm is None else norm
        elif not args.max_grad_norm and not hasattr(trainer, "_get_grad_norm"):  # transformers 4 then takes none
            gradients = [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]
            self._own_norm = _largest(gradients, args.device)

    def on_train_end(self, *_: object, **__: object) -> None:
        self._catch_up()
        if self._streak and not self._has_learned and not self._scales_loss:
            raise self._error(self._streak[0], "no step of this run had a finite one")

    def end_step(self, original: Original, loss: object, norm: Any, /, *args: object, **kwargs: object) -> object:
        """Keep the step's norm and loss. If a save is due, check all steps first."""
        if self._indices is not None:  # it is called again at an epoch's end
            seen = self._own_norm if norm is None else norm
            if self._trainer.accelerator.optimizer_step_was_skipped:  # DeepSpeed keeps the last good norm then
                seen = math.inf
            numbers = _LateNumber(seen), _LateNumber(sum(self._losses))
            self._unread.append(_Step(self._trainer.state.global_step, self._indices, *numbers))
            self._indices = None
        if self._trainer.control.should_save:  # before the checkpoint's folder is begun
            self._catch_up()
        return original(loss, norm, *args, **kwargs)

    def before_save(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Check all unread steps, and then save."""
        self._catch_up()
        return original(*args, **kwargs)

    def _catch_up(self) -> None:
        while self._unread:
            step = self._unread.popleft()
            # ZeRO reports a finite number in place of a norm that is not.
            self._judge(step, is_suspect=self._trainer.is_deepspeed_enabled and not self._unread)

    def _judge(self, step: _Step, is_suspect: bool = False) -> None:
        finite = self._lifecycle.world.all_gather_floats([step.norm.is_finite(), step.loss.is_finite()])
        norm_is_finite, loss_is_finite = map(all, finite)
        # Loss scaling never applies a gradient that is not finite, and a look at the weights waits for the device.
        is_harmless = norm_is_finite or self._scales_loss
        # A NaN loss alone proves nothing: a batch with no label has one, and a gradient of zero.
        if (is_suspect or not is_harmless or not loss_is_finite) and self._is_ruined():
            # The weights are those of the latest step, so a later one may be to blame.
            steps = [step, *self._unread]
            by_step = self._lifecycle.world.all_gather_floats([one.norm.is_finite() for one in steps])
            culprit = next((one for one, ranks in zip(steps, by_step, strict=True) if not all(ranks)), step)
            raise self._error(culprit, "it has ruined the weights, which are not saved")
        if norm_is_finite:
            self._streak, self._has_learned = [], True
            return
        self._streak.append(step)
        if len(self._streak) >= (MAX_SKIPPED_WITH_SCALING if self._scales_loss else MAX_SKIPPED):
            raise self._error(self._streak[0], f"it has stayed so for {len(self._streak)} steps")
        if not self._scales_loss:
            rows = self._rows(step)
            console.say(f"The gradient of step {step.number:,} is not finite, so its update was skipped.{rows}")

    @property
    def _scales_loss(self) -> bool:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            return bool(trainer.model_wrapped.fp16_enabled())
        return trainer.accelerator.scaler is not None

    def _is_ruined(self) -> bool:
        trained = (weight for weight in self._trainer.model.parameters() if weight.requires_grad)
        shards = [getattr(weight, "ds_tensor", weight) for weight in trained]  # ZeRO-3 keeps them there
        is_finite = math.isfinite(_largest(shards, self._trainer.args.device))
        return not all(self._lifecycle.world.all_gather_floats([is_finite])[0])

    def _rows(self, step: _Step) -> str:
        collator, world = self._lifecycle.collator, self._lifecycle.world
        names = world.all_gather_list([collator.name(step.indices)] if collator and step.indices else [])
        return f" Its rows: {'; '.join(dict.fromkeys(names))}." if names else ""

    def _error(self, step: _Step, outcome: str) -> TrainfeedError:
        return TrainfeedError(
            f"The gradient of step {step.number:,} is not finite, and {outcome}.{self._rows(step)} Check that step's "
            "data, the loss options, the learning rate and the precision, then resume from an earlier checkpoint."
        )


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _largest(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return the largest magnitude in the tensors, or NaN. Unlike a sum, it cannot overflow."""
    parts = [_local(tensor).detach() for tensor in tensors]
    values = [part.coalesce().values() if part.is_sparse else part for part in parts if not part.is_meta]
    peaks = [torch.linalg.vector_norm(value, torch.inf).float().to(device) for value in values if value.numel()]
    return torch.stack(peaks).max() if peaks else torch.zeros(())

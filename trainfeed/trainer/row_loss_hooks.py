"""Connects `row_losses` to the methods in which a trainer computes its losses and rewards, and to its logs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from trainfeed.loader.framework import Framework
from trainfeed.row_losses.capture import Capture
from trainfeed.row_losses.recorder import CapturedBatch, RowLossRecorder
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.patching import Original, Step


class RowLossHooks:
    """Captures the values of the micro-batch that a recorder is waiting for."""

    def __init__(self, trainer: Trainer, framework: Framework, recorder: Callable[[], RowLossRecorder | None]) -> None:
        self._trainer, self._framework, self._recorder = trainer, framework, recorder
        self._generates = bool(framework.rollout_methods(trainer))

    @property
    def method(self) -> str | None:
        """The name of the trainer's method that gives the values, or None if none can be matched to the rows."""
        if self._generates:
            return self._framework.reward_method(self._trainer)
        # Preference trainers evaluate without `compute_loss`.
        return "get_batch_loss_metrics" if hasattr(self._trainer, "get_batch_loss_metrics") else "compute_loss"

    def step_for(self, method: str) -> Step:
        """Return the step that wraps this method of the trainer, if it needs one."""
        return method == self.method and (self._compute_rewards if self._generates else self._compute_loss)

    def _waiting_batch(self) -> CapturedBatch | None:
        """Return the batch under way, but only for its first call: later ones may be about other rows."""
        batch = (recorder := self._recorder()) and recorder.current
        return batch if batch and batch.values is None else None

    def _compute_loss(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        batch, compute_loss = self._waiting_batch(), functools.partial(original, *args, **kwargs)
        if batch is None or len(args) < 2 or batch.metadata.zero_loss or not batch.metadata.contents:
            return compute_loss()
        capture, labels = Capture(), sum(len(ids) for sample in batch.metadata.contents for ids in sample.labels)
        batch.values = capture.values
        return capture.run(self._trainer, compute_loss, args[0], args[1], labels)

    def _compute_rewards(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        rewards = original(*args, **kwargs)
        if batch := self._waiting_batch():
            self._keep_rewards(batch, rewards, args)
        return rewards

    @never_fatal
    def _keep_rewards(self, batch: CapturedBatch, rewards: torch.Tensor, args: tuple[Any, ...]) -> None:
        size, ranks, capture = len(batch.metadata.generated_rows), self._trainer.accelerator, Capture()
        if size and len(rewards) == size * ranks.num_processes:  # they are those of all ranks, by reward function
            own = rewards[size * ranks.process_index :][:size]
            weighted = (own * self._trainer.reward_weights.to(own.device, non_blocking=True)).nansum(dim=1)
            capture.keep(rewards=weighted, tokens=torch.tensor(self._framework.generated_tokens(*args)))
            batch.values = capture.values

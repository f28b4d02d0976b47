"""Runs each micro-batch (one forward and backward pass): times it, and keeps fillers out of its loss."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from transformers import Trainer

from trainfeed.loader.fillers import Batch, RealSamplesOnly
from trainfeed.loader.framework import LossKind
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.reading.uint8.tensor import with_floats
from trainfeed.runtime.patching import Original, Patches, replaced
from trainfeed.trainer import old_versions
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.step import losses, zero_loss
from trainfeed.trainer.step.gradient_guard import GradientGuard


class MicroBatchRunner:
    """Wraps `training_step` and `compute_loss`, and matches each call with its batch's metadata."""

    _step_batches: StepBatches

    def __init__(self, trainer: Trainer, lifecycle: Lifecycle, loss_kind: LossKind, rollouts: dict[str, str]) -> None:
        """`rollouts` is what `Framework.rollout_methods` gives. It is empty for a trainer that does not generate."""
        self._trainer, self._lifecycle, self._loss_kind, self._rollouts = trainer, lifecycle, loss_kind, rollouts
        self._waiting: Iterator[BatchMetadata] = iter(())
        self._metadata: BatchMetadata | None = None  # of the batch being trained
        self._guard = GradientGuard(trainer, lifecycle)

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "training_step", self._train_batch)
        patches.wrap(self._trainer, "compute_loss", self._loss)
        if self._loss_kind == "tokens":
            patches.wrap(self._trainer, "get_train_dataloader", self._make_loader)
        for method, span in self._rollouts.items():
            if hasattr(self._trainer, method):
                patches.wrap(self._trainer, method, functools.partial(self._timed, span))
        self._guard.install(patches)

    def begin_step(self, step_batches: StepBatches) -> None:
        """Take the batches of the next step. This is a collective."""
        self._step_batches, self._waiting = step_batches, iter(step_batches.metadata)
        self._guard.begin_step(step_batches)

    def current(self) -> tuple[BatchMetadata, StepBatches] | None:
        """Return the metadata of the batch that is being trained, and the batches of its step."""
        return (self._metadata, self._step_batches) if self._metadata else None

    def end_step(self, counts: bool) -> None:
        """Recount a step's generated tokens (a collective). Of ranks with the same batches, only one `counts`."""
        if self._rollouts:
            self._lifecycle.monitor.recount(self._step_batches.metadata if counts else [])

    def _timed(self, span: str, original: Original, /, *args: object, **kwargs: object) -> object:
        with self._lifecycle.monitor.spans.of(span):
            return original(*args, **kwargs)

    def _make_loader(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Leave fillers out of training batches. Not in evaluation, which gathers batches of one size on all ranks."""
        with replaced(self._trainer, "data_collator", RealSamplesOnly(self._trainer.data_collator)):
            return original(*args, **kwargs)

    def _train_batch(
        self, original: Original, /, model: torch.nn.Module, inputs: Batch, *args: object, **kwargs: object
    ) -> torch.Tensor:
        spans = self._lifecycle.monitor.spans
        self._metadata = metadata = next(self._waiting, BatchMetadata())
        naming_its_rows = self._lifecycle.out_of_memory.training(
            self._trainer.state.global_step + 1, lambda: [metadata]
        )
        try:
            with naming_its_rows, spans.of("passes"), ExitStack() as stack:
                if self._rollouts:
                    spans.start("rollout")
                if self._metadata.zero_loss:
                    stack.enter_context(zero_loss.without_nan_gradients(self._trainer.model))
                if self._step_batches.totals.short_batches and self._lifecycle.world.size > 1:
                    gather = functools.partial(losses.gather_uneven, self._lifecycle.world)
                    stack.enter_context(replaced(self._trainer.accelerator, "gather_for_metrics", gather))
                if self._loss_kind != "groups":  # GRPO counts its batches by the accumulation
                    tokens = args[0] if args else kwargs.get("num_items_in_batch")
                    stack.enter_context(
                        old_versions.weighing_a_short_step(self._trainer, len(self._step_batches.metadata), tokens)
                    )
                # Here, so that the step's other batches stay light, and all of the trainer's own code sees floats.
                loss: torch.Tensor = original(model, with_floats(inputs, self._trainer.args.device), *args, **kwargs)
            self._guard.add_loss(loss)
            return loss
        finally:
            self._metadata = None
            spans.start("optimizer")

    def _loss(
        self, original: Original, model: torch.nn.Module, inputs: Batch, /, *args: object, **kwargs: object
    ) -> object:
        if self._metadata is None:  # an evaluation
            return original(model, inputs, *args, **kwargs)
        if self._rollouts:  # only now are there tokens
            self._metadata.count_tokens(inputs.get("model_inputs", inputs))
            self._lifecycle.monitor.spans.stop("rollout")
        with self._lifecycle.monitor.spans.of("forward"):
            if self._loss_kind == "groups":  # the adapter weighs these fillers, as it knows where they have gone
                return original(model, inputs, *args, **kwargs)
            if self._metadata.zero_loss:
                compute_loss = functools.partial(original, model, inputs, *args, **kwargs)
                return zero_loss.zero_loss(compute_loss, model, self._loss_kind == "tokens")
            loss = original(model, inputs, *args, **kwargs)
        tokens = kwargs.get("num_items_in_batch")
        scale = losses.training_scale(self._trainer, self._step_batches, self._metadata, tokens, self._loss_kind)
        if scale == 1:
            return loss
        return (loss[0] * scale, *loss[1:]) if isinstance(loss, tuple) else loss * scale

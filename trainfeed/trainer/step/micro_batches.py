"""Runs each micro-batch (one forward and backward pass): times it, and keeps fillers out of its loss."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.nn import Module
from transformers import Trainer

from trainfeed.loader.fillers import Batch, RealSamplesOnly
from trainfeed.loader.framework import Framework
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.reading.uint8 import with_floats
from trainfeed.row_losses.recorder import CapturedBatch
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime.patching import Original, replaced
from trainfeed.trainer import balance_setup, old_versions
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.step import losses
from trainfeed.trainer.step.gradient_guard import GradientGuard


class Placeholder(dict[str, torch.Tensor]):
    """Stands for a micro-batch that `group_by_video` has saved, since the trainer counts them to find a step's end."""


class MicroBatchRunner:
    """Wraps `training_step` and `compute_loss`, and matches each call with its batch's metadata."""

    step_batches: StepBatches

    def __init__(self, trainer: Trainer, lifecycle: Lifecycle, framework: Framework, guard: GradientGuard) -> None:
        self.metadata: BatchMetadata | None = None  # of the batch being trained
        self.keeps_repeats = False  # whether repeated pixels stay in uint8, for `share_prefix` to convert them once
        self._trainer, self._lifecycle, self._guard = trainer, lifecycle, guard
        self._loss_kind, self._generates = framework.loss_kind_of(trainer), bool(framework.rollout_methods(trainer))
        self._waiting: Iterator[BatchMetadata] = iter(())
        self._passes_run = 0  # in this step
        self._takes_batch_means = self._loss_kind == "tokens" and balance_setup.rules_of(trainer, framework).term

    def begin_step(self, step_batches: StepBatches) -> None:
        """Take the batches of the next step."""
        self.step_batches, self._waiting = step_batches, iter(step_batches.metadata)
        self._passes_run = 0

    def placeholders(self) -> list[Placeholder]:
        """Return what goes before the step's passes. The last must be real, since it synchronizes the gradients."""
        counts_tokens = self._trainer.args.include_num_input_tokens_seen not in (False, "no")
        # Only then, since the trainer counts the model's parameters for each batch that has these.
        names = ("input_ids", "attention_mask") if counts_tokens else ()
        return [Placeholder.fromkeys(names, torch.zeros(0, 0))] * self.step_batches.saved_batches  # type: ignore[list-item]

    def skip_placeholder(self, original: Original, /, model: Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """Train a micro-batch, or return a loss of zero for a placeholder."""
        if isinstance(inputs, Placeholder):
            return torch.zeros((), device=self._trainer.args.device)
        self._passes_run += 1
        return original(model, inputs, *args, **kwargs)

    def if_on_all_ranks(self, step: Original, original: Original, /, *args: object, **kwargs: object) -> object:
        """Apply a step that has a collective, but not to the passes that only some ranks have."""
        passes = [totals.batches for totals in self.step_batches.by_rank if totals.batches]
        if self.step_batches.weights and self._passes_run > min(passes):
            return original(*args, **kwargs)
        return step(original, *args, **kwargs)

    def end_step(self, counts: bool) -> None:
        """Recount a step's generated tokens (a collective). Of ranks with the same batches, only one `counts`."""
        if self._generates:
            self._lifecycle.monitor.recount(self.step_batches.metadata if counts else [])

    def timed(self, span: str, original: Original, /, *args: object, **kwargs: object) -> object:
        """Call `original`, and add its time to the span of this name."""
        with self._lifecycle.monitor.spans.of(span):
            return original(*args, **kwargs)

    def make_loader(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Leave fillers out of training batches. Not in evaluation, which gathers batches of one size on all ranks."""
        if self._loss_kind != "tokens":
            return original(*args, **kwargs)
        with replaced(self._trainer, "data_collator", RealSamplesOnly(self._trainer.data_collator)):
            return original(*args, **kwargs)

    def train_batch(self, original: Original, /, model: Module, inputs: Batch, *args: object, **kwargs: object) -> Any:
        """Run one forward and backward pass."""
        trainer, lifecycle, spans = self._trainer, self._lifecycle, self._lifecycle.monitor.spans
        self.metadata = metadata = next(self._waiting, BatchMetadata())
        naming_its_rows = lifecycle.out_of_memory.training(trainer.state.global_step + 1, lambda: [metadata])
        try:
            with naming_its_rows, spans.of("passes"), ExitStack() as stack:
                if self._generates:
                    spans.start("rollout")
                if self.step_batches.by_rank[lifecycle.world.rank].batches:  # or else another rank counts them
                    batch = CapturedBatch(TRAINING, trainer.state.global_step + 1, self._passes_run, metadata)
                    stack.enter_context(lifecycle.row_losses.recording(batch))
                if metadata.zero_loss:
                    stack.enter_context(losses.without_nan_gradients(trainer.model))
                if (self.step_batches.totals.short_batches or self.step_batches.weights) and lifecycle.world.size > 1:
                    gather = functools.partial(losses.gather_uneven, lifecycle.world)
                    stack.enter_context(replaced(trainer.accelerator, "gather_for_metrics", gather))
                if self._loss_kind != "groups":  # GRPO counts its batches by the accumulation
                    batches = len(self.step_batches.metadata) + self.step_batches.saved_batches
                    tokens = args[0] if args else kwargs.get("num_items_in_batch")
                    stack.enter_context(old_versions.weighing_a_short_step(trainer, batches, tokens))
                # Here, so that the step's other batches stay in uint8, and all of the trainer's own code sees floats.
                loss = original(model, with_floats(inputs, trainer.args.device, self.keeps_repeats), *args, **kwargs)
            self._guard.add_loss(loss)
            return loss
        finally:
            self.metadata = None
            spans.start("optimizer")

    def compute_loss(self, original: Original, model: Module, inputs: Batch, /, *args: Any, **kwargs: Any) -> object:
        """Time the forward pass, and weigh its loss as if the step had no fillers."""
        if self.metadata is None:  # an evaluation
            return original(model, inputs, *args, **kwargs)
        if self._generates:  # only now are there tokens
            self.metadata.count_tokens(inputs.get("model_inputs", inputs))
            self._lifecycle.monitor.spans.stop("rollout")
        with self._lifecycle.monitor.spans.of("forward"):
            if self._loss_kind == "groups":  # the adapter weighs these fillers, as it knows where they have gone
                return original(model, inputs, *args, **kwargs)
            if self.metadata.zero_loss:
                compute_loss = functools.partial(original, model, inputs, *args, **kwargs)
                return losses.zero_loss(compute_loss, model, self._loss_kind == "tokens")
            weights = self.step_batches.weights if self._takes_batch_means else None
            with losses.weighing_rows(self._trainer.model, weights, self.metadata) if weights else nullcontext():
                loss = original(model, inputs, *args, **kwargs)
        tokens = kwargs.get("num_items_in_batch")
        scale = losses.training_scale(self._trainer, self.step_batches, self.metadata, tokens, self._loss_kind)
        if scale == 1:
            return loss
        return (loss[0] * scale, *loss[1:]) if isinstance(loss, tuple) else loss * scale

"""Keeps fillers out of the loss, in training and in evaluation."""

from collections.abc import Mapping

import numpy as np
import torch
from transformers import EvalPrediction, Trainer

from trainfeed.feed.fillers import IGNORED, Batch
from trainfeed.feed.window import Window
from trainfeed.runtime.patching import Original
from trainfeed.runtime.world import World


def divides_by_tokens(trainer: Trainer, token_count: object) -> bool:
    """Whether the loss is a sum over the window's token count, rather than a mean of batch means."""
    return token_count is not None and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)


def training_scale(trainer: Trainer, window: Window, token_count: object) -> float:
    if not divides_by_tokens(trainer, token_count):
        return window.batch_scale
    return 1.0 if trainer.args.average_tokens_across_devices else window.rank_scale


def zero_loss(
    compute_loss: Original, model: torch.nn.Module, inputs: Batch, can_mask: bool, **kwargs: object
) -> torch.Tensor:
    """Run the model, so that every rank takes part in the same collectives, and return a zero with a graph."""
    result = compute_loss(model, inputs, **{**kwargs, "return_outputs": can_mask})
    loss, outputs = result if isinstance(result, tuple) else (result, None)
    logits: torch.Tensor = outputs.get("logits") if isinstance(outputs, Mapping) else None
    # A mean over no tokens is NaN, and for some losses so is its gradient. The logits are safe.
    anchor = logits[..., :1] if torch.is_tensor(logits) and logits.requires_grad else loss
    return (torch.nan_to_num(anchor.float()) * 0).sum()


class EvaluationLoss:
    """The trainer weighs each batch as if it were full. With fillers, it must be weighed by its real rows."""

    def __init__(self) -> None:
        self.is_global = False  # each rank's loss is its share of a mean over the tokens of all ranks
        self._batches: list[tuple[torch.Tensor | None, int, int]] = []

    def add(self, loss: torch.Tensor | None, samples: int, fillers: int) -> None:
        self._batches.append((loss, samples, fillers))

    def corrected(self, world: World) -> float | None:
        """A collective. None if there were no fillers, so that the trainer's figure stands."""
        own = [(float(loss) if loss is not None and samples else 0.0, samples, n) for loss, samples, n in self._batches]
        losses, samples, fillers = np.array(world.joined([own])).reshape(world.size, -1, 3).transpose(2, 0, 1)
        if not fillers.any() or not samples.any():
            return None
        if self.is_global:
            return float(np.average(losses.mean(0), weights=samples.sum(0)))
        return float(np.average(losses, weights=samples))


def metrics_without_fillers(compute_metrics: Original, prediction: EvalPrediction, **kwargs: object) -> object:
    labels, outputs = prediction.label_ids, prediction.predictions
    if all(isinstance(array, np.ndarray) and array.ndim >= 2 for array in (labels, outputs)):
        real = (labels != IGNORED).any(axis=1)
        if not real.all():
            prediction = type(prediction)(predictions=outputs[real], label_ids=labels[real])
    return compute_metrics(prediction, **kwargs)

"""Keeps fillers out of the loss, in training and in evaluation."""

import numpy as np
import torch
from transformers import EvalPrediction, Trainer

from trainfeed.feed.fillers import IGNORED
from trainfeed.feed.framework import LossKind
from trainfeed.feed.window import Window
from trainfeed.runtime.patching import Original
from trainfeed.runtime.world import World


def divides_by_tokens(trainer: Trainer, token_count: object) -> bool:
    """Whether the loss is a sum over the window's token count, rather than a mean of batch means."""
    return token_count is not None and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)


def training_scale(trainer: Trainer, window: Window, token_count: object, loss_kind: LossKind) -> float:
    """Undoes what the window's weightless batches do to a mean."""
    if _is_mean_of_batches(trainer, token_count, loss_kind):
        return window.batch_scale
    # The batches' losses are added up. The ranks' are averaged, unless the loss makes up for that.
    # LLaMA-Factory's ASFT takes a path of its own, which does not.
    is_asft = getattr(getattr(trainer, "finetuning_args", None), "use_asft_loss", False)
    return 1.0 if trainer.args.average_tokens_across_devices and not is_asft else window.rank_scale


def _is_mean_of_batches(trainer: Trainer, token_count: object, loss_kind: LossKind) -> bool:
    if loss_kind == "samples" and trainer.model_accepts_loss_kwargs:
        return True  # ms-swift's trainers take the token count as their cue to divide by the number of batches
    return not divides_by_tokens(trainer, token_count)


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

"""Keeps fillers out of the loss, in training and in evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Trainer

from trainfeed.loader.fillers import IGNORED
from trainfeed.loader.framework import LossKind
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original


def divides_by_tokens(trainer: Trainer, token_count: object) -> bool:
    """Return whether the loss is a sum divided by the step's token count, rather than a mean of batch means."""
    return token_count is not None and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)


def training_scale(
    trainer: Trainer, step_batches: StepBatches, metadata: BatchMetadata, token_count: object, loss_kind: LossKind
) -> float:
    """Return the factor for one batch's loss that undoes what the step's empty and short batches do to a mean."""
    if _is_mean_of_batches(trainer, token_count, loss_kind):
        return step_batches.batch_scale(metadata)
    # The batches' losses are added up. The ranks' are averaged, unless the loss makes up for that.
    # LLaMA-Factory's ASFT takes a path of its own, which does not.
    is_asft = getattr(getattr(trainer, "finetuning_args", None), "use_asft_loss", False)
    return 1.0 if trainer.args.average_tokens_across_devices and not is_asft else step_batches.rank_scale


def _is_mean_of_batches(trainer: Trainer, token_count: object, loss_kind: LossKind) -> bool:
    if loss_kind == "samples" and trainer.model_accepts_loss_kwargs:
        return True  # ms-swift's trainers take the token count as their cue to divide by the number of batches
    return not divides_by_tokens(trainer, token_count)


class EvaluationLoss:
    """Weighs each evaluation batch by its real rows. The trainer weighs each as if it had no fillers."""

    def __init__(self) -> None:
        self.is_global = False  # each rank's loss is its share of a mean over the tokens of all ranks
        self._batches: list[tuple[torch.Tensor | None, int, int]] = []

    def add(self, loss: torch.Tensor | None, samples: int, fillers: int) -> None:
        self._batches.append((loss, samples, fillers))

    def corrected(self, world: World) -> float | None:
        """Return the mean loss (a collective), or None if there were no fillers and the trainer's value is right."""
        own = [(float(loss) if loss is not None and samples else 0.0, samples, n) for loss, samples, n in self._batches]
        losses, samples, fillers = np.array(world.all_gather_list([own])).reshape(world.size, -1, 3).transpose(2, 0, 1)
        if not fillers.any() or not samples.any():
            return None
        if self.is_global:
            return float(np.average(losses.mean(0), weights=samples.sum(0)))
        return float(np.average(losses, weights=samples))


def metrics_without_fillers(compute_metrics: Original, prediction: EvalPrediction, **kwargs: object) -> object:
    """Compute the metrics on the rows that have a label."""
    labels, outputs = prediction.label_ids, prediction.predictions
    if all(isinstance(array, np.ndarray | torch.Tensor) and array.ndim >= 2 for array in (labels, outputs)):
        real = (labels != IGNORED).any(axis=1)
        if not real.all():
            prediction = type(prediction)(predictions=outputs[real], label_ids=labels[real])
    return compute_metrics(prediction, **kwargs)


def map_rows(outputs: Any, rows: int, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each array in `outputs` that has one entry for each of `rows` rows."""
    if isinstance(outputs, tuple | list):
        return type(outputs)(map_rows(part, rows, change) for part in outputs)
    if isinstance(outputs, Mapping):
        return {name: map_rows(part, rows, change) for name, part in outputs.items()}
    return change(outputs) if getattr(outputs, "shape", ())[:1] == (rows,) else outputs


def gather_uneven(world: World, values: Any, **_: object) -> Any:
    """Gather values from batches of different sizes, which accelerate's `gather_for_metrics` cannot do."""
    from accelerate.utils import recursively_apply

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat(world.all_gather_list([torch.atleast_1d(tensor.detach().cpu())])).to(tensor.device)

    return recursively_apply(gather, values)

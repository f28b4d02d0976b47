"""Keeps fillers out of the loss, in training and in evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import Node
from transformers import EvalPrediction, PreTrainedModel, Trainer

from trainfeed.errors import HookError
from trainfeed.grouping.weights import RowWeights
from trainfeed.loader.fillers import IGNORED
from trainfeed.loader.framework import LossKind
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches


def divides_by_tokens(trainer: Trainer, token_count: object) -> bool:
    """Return whether the loss is a sum divided by the step's token count, rather than a mean of batch means."""
    return token_count is not None and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)


def training_scale(
    trainer: Trainer, step_batches: StepBatches, metadata: BatchMetadata, token_count: object, loss_kind: LossKind
) -> float:
    """Return the factor for one batch's loss that undoes what the step's empty and short batches do to a mean."""
    if _is_mean_of_batches(trainer, token_count, loss_kind):
        return step_batches.batch_scale(metadata, by_rows=loss_kind == "samples")
    # The batches' losses are added up. The ranks' are averaged, unless the loss makes up for that.
    # LLaMA-Factory's ASFT takes a path of its own, which does not.
    is_asft = getattr(getattr(trainer, "finetuning_args", None), "use_asft_loss", False)
    return 1.0 if trainer.args.average_tokens_across_devices and not is_asft else step_batches.rank_scale


def _is_mean_of_batches(trainer: Trainer, token_count: object, loss_kind: LossKind) -> bool:
    if loss_kind == "samples" and trainer.model_accepts_loss_kwargs:
        return True  # ms-swift's trainers take the token count as their cue to divide by the number of batches
    return not divides_by_tokens(trainer, token_count)


def language_model(model: torch.nn.Module) -> PreTrainedModel:
    """Return the model that computes the loss, under any adapter."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


@contextmanager
def weighing_rows(model: torch.nn.Module, weights: RowWeights, metadata: BatchMetadata) -> Iterator[None]:
    """Make the model's own loss on a merged pass the sum of what its rows would add to their micro-batches' losses."""
    model, has_run = language_model(model), False
    original = model.loss_function

    def loss_function(logits: torch.Tensor, labels: torch.Tensor, *args: object, **options: object) -> object:
        nonlocal has_run
        has_run = True
        return weights.sum_of_batch_means(metadata.origins, original, logits, labels, *args, **options)

    with Patches() as patches:
        patches.set(model, "_loss_function", loss_function)  # the public property can be set, but not restored
        yield
    if not has_run:
        raise HookError(
            "group_by_video cannot weigh the rows, because the model did not call its loss_function. "
            "Remove the setting, or the kernel that computes the loss."
        )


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


def zero_loss(compute_loss: Callable[[], object], model: torch.nn.Module, is_masked: bool) -> torch.Tensor:
    """Return a zero that has the loss's own graph, so that the batch's passes run but add nothing to the gradient.

    Each gradient behind it is zero or NaN, and hooks remove the NaN. With `is_masked`, the batch has no label.
    """
    logits: list[torch.Tensor] = []
    whole_model: set[Node] = set()  # the graph's nodes whose gradient flows through all of the model

    def stop_gradient(module: torch.nn.Module, inputs: object, outputs: object) -> None:
        for tensor in _differentiable(outputs):
            tensor.register_hook(_zeros)
        logits.extend(_differentiable(_logits(outputs)))
        own_loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        whole_model.update(tensor.grad_fn for tensor in _differentiable([own_loss, *logits]))

    with model.register_forward_hook(stop_gradient):
        result = compute_loss()
    loss = torch.as_tensor(result[0] if isinstance(result, tuple) else result)
    ends = [loss]
    # Without labels a loss may be a constant, but the other ranks wait for this one's backward pass. Otherwise the
    # graph must be theirs: ZeRO-3 gathers weights once for each output that gets a gradient.
    if not loss.requires_grad or (is_masked and not _reaches(loss.grad_fn, whole_model)):
        ends += [tensor[..., :1] for tensor in logits]
    device = ends[-1].device if not loss.requires_grad else loss.device
    return torch.stack([(torch.nan_to_num(end.float()) * 0).sum().to(device) for end in ends]).sum()


@contextmanager
def without_nan_gradients(model: torch.nn.Module) -> Iterator[None]:
    """Remove NaN from the weights' gradients, for a loss that bypasses the model's outputs, such as a fused one.

    The hooks see this batch's share alone, before it is accumulated or sent to other ranks.
    """
    with ExitStack() as hooks:
        for weight in model.parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_hook(_without_nan))
        yield


def _reaches(start: Node | None, targets: set[Node]) -> bool:
    waiting, seen = [start], set()
    while waiting:
        node = waiting.pop()
        if node in targets:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _without_nan(gradient: torch.Tensor | None) -> torch.Tensor | None:
    # Not plain zeros: under expert parallelism it holds the gradient of other ranks' tokens.
    return None if gradient is None else gradient.nan_to_num(0.0, torch.inf, -torch.inf)


def _logits(outputs: object) -> object:
    if isinstance(outputs, Mapping):
        return outputs.get("logits")
    return next((tensor for tensor in _differentiable(outputs) if tensor.dim()), None)


def _differentiable(outputs: object) -> Iterator[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        if outputs.grad_fn is not None:  # a hook on a weight would outlive the batch
            yield outputs
    elif isinstance(outputs, Mapping | tuple | list):
        for part in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from _differentiable(part)

"""Runs a batch through the usual forward and backward pass, but lets it add nothing to the gradient.

Its loss is multiplied by zero, so each gradient behind it is zero or NaN. Hooks remove the NaN, whatever its cause.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch.autograd.graph import Node


def zero_loss(compute_loss: Callable[[], object], model: torch.nn.Module, is_masked: bool) -> torch.Tensor:
    """Return a zero that has the loss's own graph. With `is_masked`, the batch has no label."""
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

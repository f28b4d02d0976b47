"""Implements `label_logits`: shortens a batch's labels, so that the model computes logits only where there is one.

The trainer then sees labels and logits of a short sequence, aligned as usual: each logit predicts the next label.
"""

import copy
from typing import Any

import torch
from torch.nn import Module, functional

from trainfeed.loader.fillers import IGNORED, Batch
from trainfeed.runtime.patching import ModuleHook, Patches

KEY = "trainfeed_kept_logits"  # the input that carries a `KeptLogits` through the trainer's code to `ModelHooks`
_TOWERS = ("visual", "vision_tower", "audio_tower")


class KeptLogits:
    """Says at which positions of each row the model must compute logits."""

    def __init__(self, positions: torch.Tensor, inputs: dict[str, Any]) -> None:
        self.positions = positions
        self.inputs = inputs  # the model's own, where the trainer has been given shorter ones


def shorten(batch: Batch, prefix: str = "", with_mask: bool = False, most_labels: int | None = None) -> Batch:
    """Return a copy of the batch with short labels, or the batch itself if that saves nothing.

    Args:
        batch: The trainer's inputs, on the device.
        prefix: Starts the names of the inputs, in a batch that has several sets of them.
        with_mask: Shorten the attention mask too, for a loss that reads it beside the labels.
        most_labels: No sequence has more. Without it, this waits for the device to count them.
    """
    labels, ids, kept_already = (batch.get(prefix + name) for name in ("labels", "input_ids", "logits_to_keep"))
    if labels is None or ids is None or labels.dim() != 2 or torch.is_tensor(kept_already):
        return batch
    if labels.shape != (len(ids), kept_already or ids.shape[1]) or prefix + "shift_labels" in batch:
        return batch
    is_unlabelled = labels[:, 1:] == IGNORED
    most_labels = int((~is_unlabelled).sum(dim=1).max()) if most_labels is None else most_labels
    width = max(most_labels, 1) + 1  # the last logit predicts nothing
    if width >= labels.shape[1]:
        return batch
    positions = is_unlabelled.int().argsort(dim=1, stable=True)[:, :width]
    short, own_inputs = copy.copy(batch), {}
    short.pop(prefix + "logits_to_keep", None)  # ms-swift keeps all that follows the batch's first label
    for name, first in (("labels", IGNORED), ("loss_scale", 0)):
        if (values := batch.get(prefix + name)) is not None:
            short[prefix + name] = functional.pad(values[:, 1:].gather(1, positions[:, :-1]), (1, 0), value=first)
    if with_mask:
        own_inputs["attention_mask"] = batch[prefix + "attention_mask"]
        short[prefix + "attention_mask"] = torch.ones_like(positions)
    short[prefix + KEY] = KeptLogits(positions + (ids.shape[1] - labels.shape[1]), own_inputs)
    return short


def without_logits(batch: Batch) -> Batch:
    """Return a copy of a reward model's batch that asks for one logit a row, and for no loss. It uses neither."""
    short = copy.copy(batch)
    short.pop("labels", None)
    short[KEY] = KeptLogits(torch.zeros_like(batch["input_ids"][:, :1]), {})
    return short


def free_frozen_towers(patches: Patches, model: Module) -> None:
    """Keep frozen towers out of the graph.

    For gradient checkpointing, transformers 5 makes the output of every embedding require a gradient, a tower's too.
    The backward pass then goes through the whole tower, though none of its weights needs it.
    """
    for name, tower in model.named_modules():
        if name.rpartition(".")[2] in _TOWERS and hasattr(tower, "get_input_embeddings"):
            _detach_while_frozen(patches, tower)


def _detach_while_frozen(patches: Patches, tower: Module) -> None:
    try:
        embedding = tower.get_input_embeddings()
    except NotImplementedError:  # then transformers has not found it either
        return
    during_forward = Patches()

    def detach(_: Module, inputs: tuple[object, ...], output: Any) -> object:
        has_learned_input = not inputs or any(getattr(value, "requires_grad", False) for value in inputs)
        return output.detach() if torch.is_tensor(output) and not has_learned_input else output

    def before(*_: object) -> None:
        # The hook is added for each call, since it must come after transformers' own, which trainers add again.
        if not any(weight.requires_grad and "merger" not in name for name, weight in tower.named_parameters()):
            during_forward.on_undo(embedding.register_forward_hook(detach).remove)

    if isinstance(embedding, Module):
        after = ModuleHook(lambda *_: during_forward.undo())
        patches.on_undo(tower.register_forward_pre_hook(ModuleHook(before)).remove)
        patches.on_undo(tower.register_forward_hook(after, always_call=True).remove)

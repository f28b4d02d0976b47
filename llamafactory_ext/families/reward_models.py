"""Lets LLaMA-Factory build a reward model from Qwen Omni, and save one whose embeddings are tied."""

from types import ModuleType
from typing import Any

import torch

from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches


def install(patches: Patches) -> None:
    """Patch the value head's setup and the reward trainer's save."""

    def wrap_save(module: ModuleType) -> None:
        patches.wrap(module.PairwiseTrainer, "_save", _save_tied_weights_apart)

    patches.when_imported("llamafactory.train.rm.trainer", wrap_save)
    patches.wrap(packages.module("llamafactory.model.patcher"), "prepare_valuehead_model", _set_hidden_size)


def _set_hidden_size(original: Original, /, model: Any) -> None:
    """Set `config.hidden_size`, which the value head needs. LLaMA-Factory sets it only on Omni's outer config."""
    original(model)
    if not hasattr(model.config, "hidden_size"):
        model.config.hidden_size = model.config.get_text_config().hidden_size


def _save_tied_weights_apart(
    original: Original, trainer: Any, /, output_dir: str | None = None, state_dict: dict[str, Any] | None = None
) -> None:
    """Save tied weights as copies. safetensors refuses two names for one tensor, so the first save would fail."""
    weights, seen = dict(trainer.model.state_dict() if state_dict is None else state_dict), set()
    for name, weight in weights.items():
        if torch.is_tensor(weight):
            weights[name] = weight.clone() if weight.data_ptr() in seen else weight
            seen.add(weight.data_ptr())
    original(trainer, output_dir, weights)

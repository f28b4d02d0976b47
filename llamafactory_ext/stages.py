"""Fixes LLaMA-Factory's KTO, which drops videos, and its reward models, which fail with Qwen Omni or tied weights."""

from typing import Any

import torch

from trainfeed.prefix import label_logits
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original

_KL = "kl_"  # the prefix of the sequences that pair each prompt with another row's answer
# These differ between the two; the media do not.
_OF_A_SEQUENCE = ("position_ids", "mm_token_type_ids", "rope_deltas", label_logits.KEY)
_NOT_PASSED_ON = ("labels", "kto_tags")


def collate_kto(original: Original, collator: object, /, features: object) -> Any:
    """Keep the positions of the KL sequences, which the collator computes and then discards."""
    parts = []

    def keep(collate: Original, /, *args: object) -> object:
        parts.append(collate(*args))
        return parts[-1]

    parent = packages.module("llamafactory.data.collator").MultiModalDataCollatorForSeq2Seq
    with patching.wrapped(parent, "__call__", keep):
        batch = original(collator, features)
    batch.update({_KL + name: parts[-1][name] for name in _OF_A_SEQUENCE if name in parts[-1]})
    return batch


def forward_kto(original: Original, trainer: object, /, model: Original, batch: Any, prefix: str = "") -> object:
    """Give the model its videos. The trainer picks the inputs by name, and lists only images."""
    names = [name for name in batch if not name.startswith(_KL) and name not in _NOT_PASSED_ON]
    inputs = {name: batch[name] for name in names if name not in _OF_A_SEQUENCE}
    inputs.update({name: batch[prefix + name] for name in _OF_A_SEQUENCE if prefix + name in batch})
    return original(trainer, lambda **own: model(**{**inputs, **own}), batch, prefix)


def set_hidden_size(original: Original, /, model: Any) -> None:
    """Set `config.hidden_size`, which the value head needs. LLaMA-Factory sets it only on Omni's outer config."""
    original(model)
    if not hasattr(model.config, "hidden_size"):
        model.config.hidden_size = model.config.get_text_config().hidden_size


def save_tied_weights(original: Original, trainer: Any, /, output_dir: Any = None, state_dict: Any = None) -> None:
    """Save tied weights as copies. safetensors refuses two names for one tensor, so the first save would fail."""
    weights, seen = dict(trainer.model.state_dict() if state_dict is None else state_dict), set()
    for name, weight in weights.items():
        if torch.is_tensor(weight):
            weights[name] = weight.clone() if weight.data_ptr() in seen else weight
            seen.add(weight.data_ptr())
    original(trainer, output_dir, weights)

"""Gives LLaMA-Factory's KTO its videos. Its trainer picks the model's inputs by name, and lists only images."""

from collections.abc import Mapping
from typing import Any

from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original, Patches

_KL = "kl_"  # the prefix of the sequences that pair each prompt with another row's answer
_OF_A_SEQUENCE = ("position_ids", "mm_token_type_ids", "rope_deltas")  # these differ between the two; the media do not
_NOT_PASSED_ON = ("labels", "kto_tags")


def install(patches: Patches) -> None:
    """Patch KTO's collator and trainer."""
    patches.wrap(packages.module("llamafactory.data.collator").KTODataCollatorWithPadding, "__call__", _collate)
    patches.when_imported(
        "llamafactory.train.kto.trainer", lambda module: patches.wrap(module.CustomKTOTrainer, "forward", _forward)
    )


def _collate(original: Original, collator: object, /, features: object) -> Any:
    """Keep the positions of the KL sequences, which the collator computes and then discards."""
    parts = []

    def keep(collate: Original, /, *args: object) -> object:
        parts.append(collate(*args))
        return parts[-1]

    with patching.wrapped(
        packages.module("llamafactory.data.collator").MultiModalDataCollatorForSeq2Seq, "__call__", keep
    ):
        batch = original(collator, features)
    batch.update({_KL + name: parts[-1][name] for name in _OF_A_SEQUENCE if name in parts[-1]})
    return batch


def _forward(
    original: Original, trainer: object, /, model: Original, batch: Mapping[str, object], prefix: str = ""
) -> object:
    """Add the batch's inputs that the trainer leaves out. Those that it passes itself stay as they are."""
    names = [name for name in batch if not name.startswith(_KL) and name not in _NOT_PASSED_ON]
    inputs = {name: batch[prefix + name if name in _OF_A_SEQUENCE else name] for name in names}
    return original(trainer, lambda **own: model(**{**inputs, **own}), batch, prefix)

"""Makes a pack's positions as long as its tokens.

The collator lengthens a pack after its positions were counted: to a multiple of 8, and by a dummy image if it has none.
"""

from typing import Any

import torch

from trainfeed.errors import SettingsError
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches

_NEAT_POSITIONS = "_compute_rope_position_ids_with_packing"  # from version 0.9.5


def install(patches: Patches) -> None:
    """Patch the collator. In version 0.9.5, also refuse `neat_packing` with Qwen Omni."""
    collator = packages.module("llamafactory.data.collator").MultiModalDataCollatorForSeq2Seq
    patches.wrap(collator, "__call__", _collate)
    if hasattr(collator, _NEAT_POSITIONS):
        patches.wrap(collator, _NEAT_POSITIONS, _cover_the_padding)
    if packages.version_of("llamafactory") == "0.9.5":
        patches.wrap_everywhere(packages.module("llamafactory.data.loader"), "get_dataset", _refuse_neat_omni)


def _refuse_neat_omni(original: Original, /, template: Any, model: object, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Raise, before the model loads, the error that the collator would raise at the first batch."""
    if data.neat_packing and type(template.mm_plugin).__name__ == "Qwen2OmniPlugin":
        raise SettingsError("LLaMA-Factory 0.9.5 cannot use neat_packing with Qwen Omni. Use packing: true instead.")
    return original(template, model, data, *args, **kwargs)


def _collate(original: Original, collator: object, /, features: object) -> Any:
    batch = original(collator, features)
    if "position_ids" in batch and (missing := batch["input_ids"].shape[1] - batch["position_ids"].shape[-1]) > 0:
        batch["position_ids"] = torch.nn.functional.pad(batch["position_ids"], (0, missing))
    return batch


def _cover_the_padding(
    original: Original, collator: object, /, batch: Any, media: object, packs: list[Any], *rest: Any
) -> None:
    """Extend each pack's last sequence, which is its padding, to the end of the batch."""
    length, has_dummy_image = batch["input_ids"].shape[1], rest[-1]
    if not has_dummy_image:  # with one, the collator adds the positions itself
        packs = [{**pack, "sequence_boundaries": [*pack["sequence_boundaries"][:-1], length]} for pack in packs]
    original(collator, batch, media, packs, *rest)
    batch["attention_mask"] = batch["attention_mask"][:, :length]  # and lengthens the mask a second time

"""Keeps the rows of a pack apart in Qwen3.5's linear attention.

Without flash attention, `neat_packing` only builds a mask. These layers ignore it, so each row sees those before it.
"""

from types import ModuleType
from typing import Any

import torch

from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original, Patches

LAYERS = {
    "transformers.models.qwen3_5.modeling_qwen3_5": "Qwen3_5GatedDeltaNet",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe": "Qwen3_5MoeGatedDeltaNet",
}


def install(patches: Patches, module: ModuleType) -> None:
    """Patch the linear attention layer of one model module."""
    patches.wrap(getattr(module, LAYERS[module.__name__]), "forward", _row_by_row)


def _row_by_row(original: Original, layer: Any, /, hidden_states: torch.Tensor, *args: object, **kwargs: Any) -> Any:
    """Call the layer once, as ZeRO and FSDP need, with a gap before each row and a new state for each."""
    mask = kwargs.get("attention_mask")
    if mask is None or mask.dim() != 4 or not hasattr(layer, "chunk_gated_delta_rule"):
        return original(layer, hidden_states, *args, **kwargs)
    is_real, sees_previous = (mask[:, 0].diagonal(offset, 1, 2) == 0 for offset in (0, -1))
    starts = (is_real & ~torch.nn.functional.pad(sees_previous, (1, 0))).ravel()
    # The gaps are zeros, as wide as the convolution reaches. That is what it sees before a first token.
    places = torch.arange(len(starts), device=starts.device) + starts.cumsum(0) * (layer.conv_kernel_size - 1)
    cuts = places[starts].tolist()[1:]
    tokens = hidden_states.flatten(0, 1)
    spread = tokens.new_zeros(int(places[-1]) + 1, tokens.shape[1]).index_copy(0, places, tokens)

    def each_row(rule: Original, /, *inputs: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, **rest: Any) -> object:
        rows = zip(*(tensor.tensor_split(cuts, dim=1) for tensor in (*inputs, g, beta)), strict=True)
        return torch.cat([rule(*row[:-2], g=row[-2], beta=row[-1], **rest)[0] for row in rows], dim=1), None

    with patching.wrapped(layer, "chunk_gated_delta_rule", each_row):
        return original(layer, spread[None])[0, places].view_as(hidden_states)

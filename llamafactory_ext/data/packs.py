"""Handles LLaMA-Factory's packs: takes a bad row out of one, fixes its positions, and keeps its rows apart."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from llamafactory_ext.video.media_hooks import PACK
from trainfeed.errors import SettingsError
from trainfeed.loader.fillers import IGNORED
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.samples import Samples
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original

_MEDIA = ("image", "video", "audio")


class LlamaFactorySamples(Samples):
    """The samples of a LLaMA-Factory dataset. A pack can be rebuilt without its bad rows."""

    @property
    def can_split_packs(self) -> bool:
        return PACK in self.base.column_names

    @staticmethod
    def keep_rows(sample: Row, places: Sequence[int]) -> Row | None:
        """Return the pack as LLaMA-Factory would have made it from only the rows at `places`."""
        if PACK not in sample:  # pre-training, or a tokenized_path of an earlier release
            return None
        shares = [sample[PACK][at] for at in places]
        lengths = [share[0] for share in shares]
        padding = len(sample["input_ids"]) - sum(lengths)

        def kept(name: str, column: int) -> list[object]:
            starts = [0, *itertools.accumulate(share[column] for share in sample[PACK])]
            return [value for at in places for value in (sample[name] or [])[starts[at] : starts[at + 1]]]

        pack = {**sample, PACK: shares}
        for name, pad in (("input_ids", sample["input_ids"][-1]), ("labels", IGNORED), ("position_ids", 0)):
            pack[name] = kept(name, 0) + [pad] * padding
        if sample["attention_mask"][-1] == 0:  # `neat_packing` numbers the rows in the mask
            pack["attention_mask"] = _numbered(lengths, first=1) + [0] * padding
        for column, kind in enumerate(_MEDIA, 1):
            pack[f"{kind}s"] = kept(f"{kind}s", column) or None
        if sample.get("packing_params"):
            no_media = [packages.module("llamafactory.data.processor.supervised").MAX_SU_SEQ_IDX]
            pack["packing_params"] = {
                "sequence_boundaries": [0, *itertools.accumulate([*lengths, padding])],
                "right_padding_length": padding,
            }
            for column, kind in enumerate(_MEDIA, 1):
                counts = [share[column] for share in shares]
                pack["packing_params"][f"{kind}_subseq_ids"] = _numbered(counts, first=0) or no_media
        return pack


def _numbered(counts: list[int], first: int) -> list[int]:
    """Repeat each row's number as often as its count says."""
    return [number for number, count in enumerate(counts, first) for _ in range(count)]


def refuse_neat_omni(template: Any, data: Any) -> None:
    """Raise, before the model loads, the error that the collator of version 0.9.5 would raise at the first batch."""
    is_omni = type(template.mm_plugin).__name__ == "Qwen2OmniPlugin"
    if data.neat_packing and is_omni and packages.version_of("llamafactory") == "0.9.5":
        raise SettingsError("LLaMA-Factory 0.9.5 cannot use neat_packing with Qwen Omni. Use packing: true instead.")


def pad_positions(original: Original, collator: object, /, features: object) -> Any:
    """Make a pack's positions as long as its tokens.

    The collator lengthens a pack after its positions were counted: to a multiple of 8, and by a dummy image.
    """
    batch = original(collator, features)
    if "position_ids" in batch and (missing := batch["input_ids"].shape[1] - batch["position_ids"].shape[-1]) > 0:
        batch["position_ids"] = torch.nn.functional.pad(batch["position_ids"], (0, missing))
    return batch


def cover_the_padding(original: Original, collator: object, /, batch: Any, media: Any, packs: Any, *rest: Any) -> None:
    """Extend each pack's last sequence, which is its padding, to the end of the batch."""
    length, has_dummy_image = batch["input_ids"].shape[1], rest[-1]
    if not has_dummy_image:  # with one, the collator adds the positions itself
        packs = [{**pack, "sequence_boundaries": [*pack["sequence_boundaries"][:-1], length]} for pack in packs]
    original(collator, batch, media, packs, *rest)
    batch["attention_mask"] = batch["attention_mask"][:, :length]  # and lengthens the mask a second time


def keep_rows_apart(original: Original, layer: Any, /, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Keep the rows of a pack apart in Qwen3.5's linear attention, which ignores the mask of `neat_packing`.

    Without flash attention, that mask is all that separates the rows, so each row would see those before it.
    The layer is called once, as ZeRO and FSDP need, with a gap before each row and a new state for each.
    """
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

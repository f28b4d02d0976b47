"""Fixes Qwen3-Omni, to which LLaMA-Factory gives Qwen2.5-Omni's audio limit and token order, and rounded positions."""

import copy
import functools
import re
from typing import Any

import torch

from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original, Patches

_PROCESSOR = "Qwen3OmniMoeProcessor"


def install(patches: Patches) -> None:
    """Patch the Omni plugin and the collator."""
    plugin = packages.require(packages.module("llamafactory.data.mm_plugin"), "Qwen2OmniPlugin")
    patches.wrap(plugin, "_get_mm_inputs", _keep_all_audio)
    patches.wrap(plugin, "process_messages", _interleave_by_time)
    patches.wrap(packages.module("llamafactory.data.collator").MultiModalDataCollatorForSeq2Seq, "__call__", _collate)


def _keep_all_audio(original: Original, plugin: object, /, *args: Any) -> object:
    """Keep all of the audio. Qwen3-Omni takes any length, and its own processor goes past the extractor's window."""
    *media, processor = args
    if type(processor).__name__ == _PROCESSOR:
        processor = copy.copy(processor)
        vars(processor)["feature_extractor"] = functools.partial(_extract_all, processor.feature_extractor)
    return original(plugin, *media, processor)


def _extract_all(extractor: Any, audios: list[Any], **kwargs: object) -> object:
    # Whole hops only: otherwise a clip's number of features would depend on the other clips of its batch.
    longest = -(-max(map(len, audios)) // extractor.hop_length) * extractor.hop_length
    return extractor(audios, **{"max_length": max(longest, extractor.n_samples), **kwargs})


def _interleave_by_time(original: Original, plugin: Any, /, *args: Any) -> object:
    """Put a video's tokens and its audio tokens in the order that Qwen3-Omni's own processor gives them."""
    _, _, videos, audios, processor = args
    if not (videos and audios and type(processor).__name__ == _PROCESSOR and plugin.expand_mm_tokens):
        return original(plugin, *args)
    inputs: dict[str, torch.Tensor] = {}
    with patching.wrapped(plugin, "_get_mm_inputs", lambda get, *row: inputs.update(get(*row)) or inputs):
        messages = original(plugin, *args)
    defaults = packages.module(type(processor).__module__).Qwen3OmniMoeProcessorKwargs._defaults["videos_kwargs"]
    timing = {name: defaults[name] for name in ("position_id_per_seconds", "seconds_per_chunk")}
    grids, seconds = iter(inputs["video_grid_thw"]), iter(inputs["video_second_per_grid"].tolist())
    tag = plugin.vision_bos_token + plugin.video_token + plugin.vision_eos_token

    def reorder(found: re.Match[str]) -> Any:
        lengths = iter([found[0].count(plugin.audio_token)])
        return processor.replace_multimodal_special_tokens([tag], lengths, iter([]), grids, seconds, True, **timing)[0]

    block = f"{re.escape(plugin.vision_bos_token + plugin.audio_bos_token)}.*?{re.escape(plugin.vision_eos_token)}"
    return [{**message, "content": re.sub(block, reorder, message["content"])} for message in messages]


def _collate(original: Original, collator: Any, /, features: object) -> object:
    batch, processor = original(collator, features), collator.processor
    if type(processor).__name__ != _PROCESSOR:
        return batch
    # Its positions are floats, which would be cast to the model's dtype. bfloat16 is exact only up to 256.
    if "position_ids" in batch and getattr(collator, "compute_dtype", None) != torch.float32:
        batch["position_ids"] = batch["position_ids"].long()  # as in ms-swift
    # Tokens that were stored earlier end at the window. The model would give the rest of the audio to the next row.
    lengths = batch.get("feature_attention_mask", torch.zeros(1, 1)).sum(-1)
    if lengths.max() > processor.feature_extractor.nb_max_frames:
        needed = packages.module(type(processor).__module__)._get_feat_extract_output_lengths(lengths).sum()
        found = (batch["input_ids"] == collator.tokenizer.convert_tokens_to_ids(processor.audio_token)).sum()
        if found != needed:
            raise ValueError(f"the sound needs {needed} tokens, and has {found}. Make the tokenized_path again")
    return batch

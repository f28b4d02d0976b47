"""Fixes the tokens and pixels that LLaMA-Factory's plugins make for some model families."""

import copy
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from trainfeed.errors import SettingsError
from trainfeed.rows.row_errors import TagError
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original

_BEFORE_A_FRAME = re.compile(r"Frame\d+: <img>$")
_TOKENS_BEFORE = 24  # enough for that text, even at one token a character
_HIDDEN = "\0trainfeed video\0"  # stands for a video's tag while the plugin expands the other media
# These stack a batch's videos, so all must have the same number of frames. Their models see only a list of frames.
_STACKING = ("Gemma4VideoProcessor", "LlavaNextVideoVideoProcessor")
_QWEN3_OMNI = "Qwen3OmniMoeProcessor"


def internvl_in_token_order(original: Original, /, *args: object, **kwargs: object) -> Any:
    """Return InternVL's inputs with the pixels in the order of their tokens. Stock puts all images before videos."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not (given["images"] and given["videos"]):
        return original(*args, **kwargs)
    none = [0] * len(given["batch_ids"])
    inputs = original(**{**given, "videos": [], "vidlens": none})
    frames = original(**{**given, "images": [], "imglens": none})
    tiles = {False: iter(inputs["pixel_values"]), True: iter(frames["pixel_values"])}
    rows = zip(given["batch_ids"], given["imglens"], given["vidlens"], strict=True)
    order = [is_frame for row in rows for is_frame in _tiles_of(*row, given["processor"])]
    return {**inputs, "pixel_values": torch.stack([next(tiles[is_frame]) for is_frame in order])}


def _tiles_of(ids: list[int], images: int, videos: int, processor: Any) -> Iterator[bool]:
    """Yield, for each tile that a row's tokens stand for, whether it is a video's frame."""
    tokenizer, start, found_images = processor.tokenizer, 0, 0
    context = tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
    for is_media, run in itertools.groupby(ids, context.__eq__):
        length = len(list(run))
        if is_media:
            before = tokenizer.decode(ids[max(start - _TOKENS_BEFORE, 0) : start])
            is_frame = bool(_BEFORE_A_FRAME.search(before) if images and videos else videos)
            found_images += not is_frame
            yield from [is_frame] * (length // processor.image_seq_length)
        start += length
    if found_images != images:
        raise TagError("its text has 'FrameN: ' before an <image> tag, which looks like its video (change that text)")


def expand_each_video(
    original: Original, plugin: Any, /, messages: Any, images: Any, videos: Any, audios: Any, processor: Any
) -> Any:
    """Expand each video's tag alone, as if in a first turn: the plugin gets that case right.

    The plugins of Qwen3-VL, GLM-4V and LLaVA-NeXT-Video give every video the first one's frame count. That of Qwen3-VL
    also picks timestamps by turn, not by video.
    """
    tag = packages.module("llamafactory.data.mm_plugin").VIDEO_PLACEHOLDER
    if not videos or (len(videos) == 1 and tag in messages[0]["content"]):
        return original(plugin, messages, images, videos, audios, processor)
    plugin._validate_input(processor, images, videos, audios)
    plugin._validate_messages(messages, images, videos, audios)
    alone = [{"role": "user", "content": tag}]
    expansions = (original(plugin, alone, [], [video], [], processor)[0]["content"] for video in videos)
    hidden = [{**message, "content": message["content"].replace(tag, _HIDDEN)} for message in messages]
    expanded = original(plugin, hidden, images, [], audios, processor)
    for message in expanded:
        first, *rest = message["content"].split(_HIDDEN)
        message["content"] = first + "".join(next(expansions) + text for text in rest)
    return expanded


def call_video_processor(original: Original, processor: object, /, videos: Any, **kwargs: Any) -> Any:
    """Drop the argument `images=None`, which transformers 5 refuses, and join videos of different lengths."""
    if kwargs.get("images") is None:
        kwargs.pop("images", None)
    is_frame_lists = isinstance(videos, list) and all(isinstance(video, list) for video in videos)
    if type(processor).__name__ not in _STACKING or not is_frame_lists or len(set(map(len, videos))) <= 1:
        return original(processor, videos, **kwargs)
    metadata = kwargs.pop("video_metadata", None)
    parts = [
        original(processor, [video], video_metadata=metadata and [metadata[at]], **kwargs)
        for at, video in enumerate(videos)
    ]
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(values: list[Any]) -> object:
    """Join tensors of frames into one long video. Anything else has one item for each video."""
    if torch.is_tensor(values[0]) and values[0].dim() > 1:
        return torch.cat(values, dim=1)
    return [value[0] for value in values]


def glm4v_inputs(original: Original, plugin: object, /, images: Any, videos: Any, audios: Any, processor: Any) -> Any:
    """Call GLM-4V's processor as it expects since transformers 4.57, and return the timestamps that it used to."""
    read: dict[str, Any] = {}

    def keep(regularize: Original, /, *args: object, **kwargs: object) -> object:
        read.update(regularize(*args, **kwargs))
        return read

    def stamp(position: float) -> str:
        frame: str = processor.replace_frame_token_id(position / getattr(processor, "video_fps", 2.0))
        return frame.rpartition("<|end_of_image|>")[2]

    def preprocess(process: Original, /, videos: object, **kwargs: Any) -> object:
        if "total_frames" not in (kwargs.get("video_metadata") or [{}])[0]:  # the call is no longer the old one
            return process(videos, **kwargs)
        if "frames_indices" not in read or not hasattr(processor, "replace_frame_token_id"):
            raise SettingsError(
                "GLM-4V cannot train on video with these versions. Upgrade to LLaMA-Factory 0.9.5 and transformers 5.6."
            )
        timestamps = [list(map(stamp, positions[::2])) for positions in read["frames_indices"]]
        return {**process(videos, do_sample_frames=False, return_tensors="pt"), "timestamps": timestamps}

    if not videos or not hasattr(processor.video_processor, "_decode_and_sample_videos"):  # the old call still works
        return original(plugin, images, videos, audios, processor)
    with (
        patching.wrapped(plugin, "_regularize_videos", keep),
        patching.wrapped(processor.video_processor, "preprocess", preprocess),
    ):
        return original(plugin, images, videos, audios, processor)


def keep_all_audio(original: Original, plugin: object, /, *args: Any) -> object:
    """Keep all of the audio. Stock applies Qwen2.5-Omni's length limit, but Qwen3-Omni takes any length."""
    *media, processor = args
    if type(processor).__name__ == _QWEN3_OMNI:
        processor = copy.copy(processor)
        vars(processor)["feature_extractor"] = functools.partial(_extract_all, processor.feature_extractor)
    return original(plugin, *media, processor)


def _extract_all(extractor: Any, audios: list[Any], **kwargs: object) -> object:
    # Whole hops only: otherwise a clip's number of features would depend on the other clips of its batch.
    longest = -(-max(map(len, audios)) // extractor.hop_length) * extractor.hop_length
    return extractor(audios, **{"max_length": max(longest, extractor.n_samples), **kwargs})


def interleave_by_time(original: Original, plugin: Any, /, *args: Any) -> object:
    """Order a video's tokens and its audio tokens as Qwen3-Omni's processor does. Stock uses Qwen2.5-Omni's order."""
    _, _, videos, audios, processor = args
    if not (videos and audios and type(processor).__name__ == _QWEN3_OMNI and plugin.expand_mm_tokens):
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


def collate_omni(original: Original, collator: Any, /, features: object) -> object:
    """Keep Qwen3-Omni's positions exact, and refuse stored tokens that cover only a part of the audio."""
    batch, processor = original(collator, features), collator.processor
    if collator.model is None and "video_second_per_grid" in batch:  # `generate` computes the positions from these
        batch["video_second_per_grid"] = batch["video_second_per_grid"].tolist()  # a tensor would be cast too
    if type(processor).__name__ != _QWEN3_OMNI:
        return batch
    # Its positions are floats, which would be cast to the model's dtype. bfloat16 is exact only up to 256.
    if "position_ids" in batch and getattr(collator, "compute_dtype", None) != torch.float32:
        batch["position_ids"] = batch["position_ids"].long()  # as in ms-swift
    # Older stored tokens end at the extractor's limit. The model would give the rest of the audio to the next row.
    lengths = batch.get("feature_attention_mask", torch.zeros(1, 1)).sum(-1)
    if lengths.max() > processor.feature_extractor.nb_max_frames:
        needed = packages.module(type(processor).__module__)._get_feat_extract_output_lengths(lengths).sum()
        found = (batch["input_ids"] == collator.tokenizer.convert_tokens_to_ids(processor.audio_token)).sum()
        if found != needed:
            raise ValueError(f"the sound needs {needed} tokens, and has {found}. Make the tokenized_path again")
    return batch

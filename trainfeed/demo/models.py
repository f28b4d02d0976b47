"""Builds tiny Qwen models with random weights, offline. They load in transformers 4 and 5."""

import json
from pathlib import Path
from typing import Literal

import torch
import transformers
from tokenizers import pre_tokenizers

from trainfeed.runtime.json_files import Record

Kind = Literal["text", "qwen3vl", "qwen25vl"]

_SPECIAL_NAMES = (
    *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
    *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
)
_SPECIAL = [f"<|{name}|>" for name in _SPECIAL_NAMES]
_QWEN_FIRST_SPECIAL = 151643  # ms-swift's templates hold Qwen's media token ids as constants
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for c in m['content'] %}"
    "{% if c['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif c['type'] == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ c['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IS_V5 = int(transformers.__version__.split(".")[0]) >= 5


def _tokenizer(folder: Path, first_special: int) -> transformers.PreTrainedTokenizerBase:
    """Return a tokenizer with one token per byte, so that a test can count tokens."""
    vocabulary = {char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocabulary.update({f"_{at}": at for at in range(256, first_special)})
    vocabulary.update({token: first_special + at for at, token in enumerate(_SPECIAL)})
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "additional_special_tokens": _SPECIAL[1:]}
    kind = transformers.Qwen2TokenizerFast
    tokenizer = kind.from_pretrained(folder, model_max_length=131072, unk_token=None, **special)
    tokenizer.chat_template = _CHAT
    return tokenizer


def make_model(kind: Kind, folder: Path, real_token_ids: bool = True) -> Path:
    """Save a tiny model in `folder`, and return the folder.

    Without `real_token_ids` the vocabulary has 270 tokens. That is quicker, but works only in LLaMA-Factory.
    """
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(folder, _QWEN_FIRST_SPECIAL if real_token_ids and kind != "text" else 256)
    token = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": kind != "text",
        "bos_token_id": token("<|endoftext|>"),
        "eos_token_id": token("<|im_end|>"),
        "pad_token_id": token("<|endoftext|>"),
    }
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    shared = {
        "image_token_id": token("<|image_pad|>"),
        "video_token_id": token("<|video_pad|>"),
        "vision_start_token_id": token("<|vision_start|>"),
        "vision_end_token_id": token("<|vision_end|>"),
        "tie_word_embeddings": True,
    }
    if kind == "text":
        model, processor = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text)), tokenizer
    elif kind == "qwen3vl":
        model, processor = _qwen3vl(text, vision, shared, tokenizer)
    else:
        model, processor = _qwen25vl(text, vision, shared, tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _rope(**more: object) -> Record:
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], **more}
    if _IS_V5:
        return {"rope_parameters": {**rope, "rope_theta": 1e6}}
    return {"rope_scaling": rope, "rope_theta": 1e6}


def _size(shortest: int, longest: int) -> Record:
    return {"size": {"shortest_edge": shortest, "longest_edge": longest}}


def _qwen3vl(
    text: Record, vision: Record, shared: Record, tokenizer: transformers.PreTrainedTokenizerBase
) -> tuple[torch.nn.Module, transformers.ProcessorMixin]:
    config = transformers.Qwen3VLConfig(
        text_config={**text, "head_dim": 16, **_rope(mrope_interleaved=True)},
        vision_config={**vision, "patch_size": 16, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        **shared,
    )
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, **scaling}
    return transformers.Qwen3VLForConditionalGeneration(config), transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**_size(65536, 16777216), **patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**_size(4096, 25165824), **patches),
        tokenizer=tokenizer,
        chat_template=_CHAT,
    )


def _qwen25vl(
    text: Record, vision: Record, shared: Record, tokenizer: transformers.PreTrainedTokenizerBase
) -> tuple[torch.nn.Module, transformers.ProcessorMixin]:
    text = {**text, **_rope()}
    vision = {**vision, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    if _IS_V5:
        config = transformers.Qwen2_5_VLConfig(vision_config=vision, text_config=text, **shared)
    else:
        config = transformers.Qwen2_5_VLConfig(vision_config=vision, **{**text, **shared})
    parts = {"image_processor": transformers.Qwen2VLImageProcessor(**_size(3136, 12845056))}
    if hasattr(transformers, "Qwen2VLVideoProcessor"):
        parts["video_processor"] = transformers.Qwen2VLVideoProcessor(**_size(3136, 12845056))
    processor = transformers.Qwen2_5_VLProcessor(**parts, tokenizer=tokenizer, chat_template=_CHAT)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), processor

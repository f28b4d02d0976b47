"""Tiny random models of video families other than Qwen's, built offline. They need transformers 5."""

import torch
import transformers
from tokenizers import pre_tokenizers

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tokenizer(named):
    """One token a byte, as in the Qwen models of the tests."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *named.values()]
    vocabulary = {token: at for at, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *special])}
    ends = {"unk_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=special, **ends, **named)


def make_internvl(folder):
    torch.manual_seed(0)
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer, size = _tokenizer({**named, "video_token": "<video>"}), {"height": 56, "width": 56}
    config = transformers.InternVLConfig(
        vision_config={**_TEXT, "image_size": [56, 56]},
        text_config={**_TEXT, "num_key_value_heads": 1, "vocab_size": len(tokenizer)},
        image_seq_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    transformers.InternVLForConditionalGeneration(config).save_pretrained(folder)
    images, videos = transformers.GotOcr2ImageProcessor(size=size), transformers.InternVLVideoProcessor(size=size)
    transformers.InternVLProcessor(images, tokenizer, videos, 4).save_pretrained(folder)
    return folder

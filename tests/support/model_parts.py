"""The parts that the tiny models of all families share."""

import transformers
from tokenizers import pre_tokenizers

from trainfeed.demo.models import _CHAT as CHAT

CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}


def make_tokenizer(special, first=256, **named):
    """Return a tokenizer with one token for each byte, and `special` numbered from `first`."""
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", **named}
    special = list(dict.fromkeys([*special, *named.values()]))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"_{at}" for at in range(256, first)), *special]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: at for at, token in enumerate(tokens)},
        merges=[],
        unk_token=None,
        model_max_length=131072,
        extra_special_tokens=special,
        **named,
    )
    tokenizer.chat_template = CHAT
    return tokenizer

"""Tiny random Qwen2.5-Omni and Qwen3-Omni, without their speech output."""

import transformers as tf

from support.model_parts import CHAT, CHAT_TOKENS, ROPE, TEXT, make_tokenizer

_AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32, "output_dim": 32}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
_SIZE = {"shortest_edge": 3136, "longest_edge": 12845056}
_ROLES = ("audio", "audio_bos", "audio_eos", "vision_bos", "vision_eos", "image", "video")


def _tokenizer(names):
    """Return the tokenizer, and the id of each role's token."""
    named = {f"{role}_token": f"<|{name}|>" for role, name in zip(_ROLES, names.split(), strict=True)}
    tokenizer = make_tokenizer(CHAT_TOKENS, 8000, **named)  # so many that GRPO does not generate a media token
    return tokenizer, {role: tokenizer.convert_tokens_to_ids(named[f"{role}_token"]) for role in _ROLES}


def _boundaries(ids):
    ends = {"start": "bos", "end": "eos"}
    return {f"{kind}_{end}_token_id": ids[f"{kind}_{ends[end]}"] for kind in ("audio", "vision") for end in ends}


def omni25(real_token_ids):
    tokenizer, ids = _tokenizer("AUDIO audio_bos audio_eos vision_bos vision_eos IMAGE VIDEO")
    thinker = {
        "text_config": {**TEXT, "vocab_size": len(tokenizer), "rope_parameters": dict(ROPE)},
        "audio_config": _AUDIO,
        "vision_config": {**_VISION, "fullatt_block_indexes": [0]},
        **{f"{kind}_token_index": ids[kind] for kind in ("audio", "image", "video")},
        **_boundaries(ids),
    }
    config = tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    pictures = tf.Qwen2VLImageProcessor(size=dict(_SIZE)), tf.Qwen2VLVideoProcessor(size=dict(_SIZE))
    sound = tf.WhisperFeatureExtractor(feature_size=128)  # a window of 30 s, which is faster than the published 300 s
    return tf.Qwen2_5OmniForConditionalGeneration(config), tf.Qwen2_5OmniProcessor(*pictures, sound, tokenizer, CHAT)


def omni3(real_token_ids):
    tokenizer, ids = _tokenizer("audio_pad audio_start audio_end vision_start vision_end image_pad video_pad")
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    thinker = {
        "text_config": {**TEXT, **experts, "vocab_size": len(tokenizer), "head_dim": 16, "rope_parameters": dict(ROPE)},
        "audio_config": {**_AUDIO, "n_window": 50, "n_window_infer": 800, "downsample_hidden_size": 8},
        "vision_config": {**_VISION, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        "position_id_per_seconds": 13,
        **{f"{kind}_token_id": ids[kind] for kind in ("audio", "image", "video")},
        **_boundaries(ids),
    }
    config = tf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    pictures = [kind(patch_size=16, size=dict(_SIZE)) for kind in (tf.Qwen2VLImageProcessor, tf.Qwen2VLVideoProcessor)]
    sound = tf.WhisperFeatureExtractor(feature_size=128)  # its window is 30 s, as users report of the published model
    return tf.Qwen3OmniMoeForConditionalGeneration(config), tf.Qwen3OmniMoeProcessor(*pictures, sound, tokenizer, CHAT)

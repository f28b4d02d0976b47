"""Tiny random models of each video family, built offline. All but the demo's two need transformers 5.

Sizes and token ids are made up, except where a template of ms-swift holds an id as a constant.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as tf

from support import omni
from support.model_parts import CHAT, CHAT_TOKENS, ROPE, TEXT, make_tokenizer
from trainfeed.demo.models import _QWEN_FIRST_SPECIAL, _SPECIAL

_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_EIGHT_FRAMES = {"do_sample_frames": True, "num_frames": 8}  # ms-swift leaves some families' limit to their processor
_SQUARE = {"height": 56, "width": 56}


def _qwen_tokenizer(first):
    """Return the tokenizer, and the ids that a config needs."""
    tokenizer = make_tokenizer(_SPECIAL, first)
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return tokenizer, {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{names[key]}|>") for key in names}


def _qwen_text(tokenizer, **more):
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**TEXT, **ends, "vocab_size": len(tokenizer), "tie_word_embeddings": True, **more}


def _qwen3_processor(tokenizer):
    patches = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 4096, "longest_edge": 16777216}, **patches)
    videos = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}, **patches)
    return tf.Qwen3VLProcessor(image_processor=images, video_processor=videos, tokenizer=tokenizer, chat_template=CHAT)


def _qwen2vl(real_token_ids):
    tokenizer, ids = _qwen_tokenizer(_QWEN_FIRST_SPECIAL if real_token_ids else 256)
    config = tf.Qwen2VLConfig(
        text_config=_qwen_text(tokenizer, rope_parameters=dict(ROPE)),
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        tie_word_embeddings=True,
        **ids,
    )
    size = {"shortest_edge": 3136, "longest_edge": 12845056}
    images, videos = tf.Qwen2VLImageProcessor(size=dict(size)), tf.Qwen2VLVideoProcessor(size=dict(size))
    return tf.Qwen2VLForConditionalGeneration(config), tf.Qwen2VLProcessor(images, tokenizer, videos, CHAT)


def _qwen3vl_moe(real_token_ids):
    tokenizer, ids = _qwen_tokenizer(_QWEN_FIRST_SPECIAL if real_token_ids else 256)
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    config = tf.Qwen3VLMoeConfig(
        text_config=_qwen_text(tokenizer, head_dim=16, rope_parameters={**ROPE, "mrope_interleaved": True}, **experts),
        vision_config={**_QWEN_TOWER, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        tie_word_embeddings=True,
        **ids,
    )
    return tf.Qwen3VLMoeForConditionalGeneration(config), _qwen3_processor(tokenizer)


def _qwen35(real_token_ids):
    tokenizer, ids = _qwen_tokenizer(248044 if real_token_ids else 256)
    text = _qwen_text(
        tokenizer,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        rope_parameters={**ROPE, "mrope_interleaved": True, "partial_rotary_factor": 1.0},
        **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    )
    vision = {**_QWEN_TOWER, "num_position_embeddings": 64}
    config = tf.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    model = tf.Qwen3_5ForConditionalGeneration(config)
    model.model.language_model.layers[0].linear_attn.A_log.data.fill_(-8)  # or it forgets within a few tokens
    return model, _qwen3_processor(tokenizer)


def _internvl(real_token_ids):
    images = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = make_tokenizer(CHAT_TOKENS, video_token="<video>", **images)
    config = tf.InternVLConfig(
        vision_config={**_TOWER, "image_size": [56, 56]},
        text_config={**TEXT, "vocab_size": len(tokenizer)},
        image_seq_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    images, videos = tf.GotOcr2ImageProcessor(size=_SQUARE), tf.InternVLVideoProcessor(size=_SQUARE, **_EIGHT_FRAMES)
    return tf.InternVLForConditionalGeneration(config), tf.InternVLProcessor(images, tokenizer, videos, 4, CHAT)


def _glm4v(real_token_ids):
    media = [f"{end}_of_{kind}" for kind in ("image", "video") for end in ("begin", "end")]
    marks = [f"<|{name}|>" for name in ("system", "user", "assistant", "observation", *media, "image", "video")]
    special = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *marks, "<think>", "</think>"]
    tokenizer = make_tokenizer([*special, "</answer>"], 151329 if real_token_ids else 256, eos_token="<|endoftext|>")
    token = tokenizer.convert_tokens_to_ids
    ids = {f"{kind}_token_id": token(f"<|{kind}|>") for kind in ("image", "video")}
    for kind in ("image", "video"):
        ids[f"{kind}_start_token_id"] = token(f"<|begin_of_{kind}|>")
        ids[f"{kind}_end_token_id"] = token(f"<|end_of_{kind}|>")
    rope = {**ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    text = {**TEXT, "vocab_size": len(tokenizer), "rope_parameters": rope}
    config = tf.Glm4vConfig(text_config=text, vision_config=_QWEN_TOWER, **ids)
    processor = tf.Glm4vProcessor(tf.Glm4vImageProcessor(), tokenizer, tf.Glm4vVideoProcessor(max_duration=4), CHAT)
    return tf.Glm4vForConditionalGeneration(config), processor


def _gemma4(real_token_ids):
    named = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "boa": "<|audio>", "eoa": "<audio|>"}
    named.update(audio="<|audio|>", pad="<pad>", eos="<eos>", bos="<bos>")
    special = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|video|>"]
    tokenizer = make_tokenizer(special, **{f"{role}_token": token for role, token in named.items()})
    ids = {role: tokenizer.convert_tokens_to_ids(token) for role, token in {**named, "video": "<|video|>"}.items()}
    text = {**TEXT, "vocab_size": len(tokenizer), "head_dim": 16, "global_head_dim": 16}
    text.update(vocab_size_per_layer_input=len(tokenizer), hidden_size_per_layer_input=8)
    config = tf.Gemma4Config(
        text_config={**text, **{f"{role}_token_id": ids[role] for role in ("pad", "eos", "bos")}},
        vision_config={**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128},
        eoa_token_index=ids["eoa"],
        **{f"{role}_token_id": ids[role] for role in ("boi", "eoi", "image", "video", "boa", "audio")},
    )
    sound, images = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(max_soft_tokens=70)
    processor = tf.Gemma4Processor(sound, images, tokenizer, tf.Gemma4VideoProcessor(**_EIGHT_FRAMES), CHAT)
    return tf.Gemma4ForConditionalGeneration(config), processor


def _llava_config(kind, tower, language, first=256):
    """Return a tokenizer, and a config of the class `kind`."""
    tokenizer = make_tokenizer([*CHAT_TOKENS, "<image>", "<video>"], first)
    return tokenizer, kind(
        vision_config={**_TOWER, "model_type": tower, "image_size": 56, "patch_size": 14},
        text_config={**TEXT, "model_type": language, "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        image_grid_pinpoints=[[56, 56]],
    )


def _llava_video(real_token_ids):
    tokenizer, config = _llava_config(tf.LlavaNextVideoConfig, "clip_vision_model", "llama")
    sizes = {"size": {"shortest_edge": 56}, "crop_size": _SQUARE}
    return tf.LlavaNextVideoForConditionalGeneration(config), tf.LlavaNextVideoProcessor(
        tf.LlavaNextVideoVideoProcessor(size=_SQUARE, crop_size=_SQUARE),  # a crop would cut the barcode
        tf.LlavaNextImageProcessor(image_grid_pinpoints=[[56, 56]], **sizes),
        tokenizer,
        CHAT,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def _onevision(real_token_ids):
    first = _QWEN_FIRST_SPECIAL if real_token_ids else 256
    tokenizer, config = _llava_config(tf.LlavaOnevisionConfig, "siglip_vision_model", "qwen2", first)
    return tf.LlavaOnevisionForConditionalGeneration(config), tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=[[56, 56]]),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(size=_SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=CHAT,
    )


class Family(NamedTuple):
    name: str  # as in the docs
    build: Callable | None  # None for the models of the demo
    lf_template: str | None  # None where LLaMA-Factory does not have the family
    swift_model_type: str
    swift_template: str

    def arguments(self, framework):
        if framework == "swift":
            return {"model_type": self.swift_model_type, "template": self.swift_template}
        return {"template": self.lf_template}


FAMILIES = {
    "qwen2vl": Family("Qwen2-VL", _qwen2vl, "qwen2_vl", "qwen2_vl", "qwen2_vl"),
    "qwen25vl": Family("Qwen2.5-VL", None, "qwen2_vl", "qwen2_5_vl", "qwen2_5_vl"),
    "qwen3vl": Family("Qwen3-VL", None, "qwen3_vl_nothink", "qwen3_vl", "qwen3_vl"),
    "qwen3vl_moe": Family("Qwen3-VL MoE", _qwen3vl_moe, "qwen3_vl_nothink", "qwen3_vl_moe", "qwen3_vl"),
    "qwen35": Family("Qwen3.5", _qwen35, "qwen3_5_nothink", "qwen3_5", "qwen3_5"),
    "omni25": Family("Qwen2.5-Omni", omni.omni25, "qwen2_omni", "qwen2_5_omni", "qwen2_5_omni"),
    "omni3": Family("Qwen3-Omni", omni.omni3, "qwen3_omni_nothink", "qwen3_omni_moe", "qwen3_omni"),
    "internvl": Family("InternVL", _internvl, "intern_vl", "internvl", "internvl_hf"),
    "glm4v": Family("GLM-4V", _glm4v, "glm4v", "glm4v", "glm4v"),
    "gemma4": Family("Gemma 4", _gemma4, "gemma4", "gemma4", "gemma4"),
    "llavavideo": Family(
        "LLaVA-NeXT-Video", _llava_video, "llava_next_video_yi", "llava_next_video_hf", "llava_next_video_hf"
    ),
    "onevision": Family("LLaVA-OneVision", _onevision, None, "llava_onevision_hf", "llava_onevision_hf"),
}


def make_family(kind, folder, real_token_ids):
    torch.manual_seed(0)
    tf.logging.disable_progress_bar()
    for part in FAMILIES[kind].build(real_token_ids):
        part.save_pretrained(folder)
    if kind == "omni25":
        torch.save({}, folder / "spk_dict.pt")  # its voices
    return folder

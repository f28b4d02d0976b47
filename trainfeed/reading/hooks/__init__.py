"""Patches the libraries that both frameworks use for video.

`qwen_utils` and `hf_decoders` make qwen-vl-utils and transformers use our reader. `time_positions`, `glm4v_frames` and
`omni` each fix how a model family in transformers handles video tokens.
"""

"""Patches the libraries that both frameworks use for video. The table in `reading.session` lists every patch.

`qwen_utils` and `hf_decoders` make qwen-vl-utils and transformers use our reader. `model_fixes` fixes how some model
families in transformers handle video tokens.
"""

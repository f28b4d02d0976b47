"""Follows each row from its file to LLaMA-Factory's tokenized dataset.

Read `dataset_hooks` first, then the stages: `converting`, `tokenizing` (with `fit_videos`) or `pretraining`, `packs`.
`tokenized_path` handles stored tokens.
"""

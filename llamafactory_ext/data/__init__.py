"""Follows each row from its file to LLaMA-Factory's tokenized dataset.

Read `dataset_hooks` first, then the stages: `converting`, `tokenizing` or `pretraining`, `packs`.
`tokenized_path` handles stored tokens.
"""

"""Shards samples among the ranks and builds their batches, inside the framework's own loader.

Read `sharding` (what the stock loader would do), `sampler`, `collator` with `fillers`, `metadata`, `loaders` and
`step_batches`, in that order. `generation` (GRPO and GKD) and `passthrough` (unknown loaders) are the special cases.
`framework` is what an adapter provides. `autosize` and `early_check` run once, before training.
"""

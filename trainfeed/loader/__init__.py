"""Shards samples among the ranks and builds their batches, inside the framework's own loader.

Read `sampler`, `collator` with `fillers`, `metadata`, `loaders` and `step_batches`, in that order. `generation` (GRPO
and GKD) and `passthrough` (unknown loaders) are the special cases. `framework` is what an adapter provides. `autosize`
runs once, before training.
"""

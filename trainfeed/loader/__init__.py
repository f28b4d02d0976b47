"""Shards samples among the ranks and builds their batches, inside the framework's own loader.

Read `sampler`, `collator` with `fillers`, `metadata`, `loaders` and `step_batches`, in that order. `passthrough` is
for unknown loaders. `framework` is what an adapter provides. `autosize` runs once, before training.
"""

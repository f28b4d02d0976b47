"""Makes Megatron-SWIFT's own loop drive the same lifecycle as a `transformers.Trainer` does.

Read `loop` first, then `batches` (the loader), `steps` (the plan) and `draws` (the position). `trial` is for `tune`.
"""

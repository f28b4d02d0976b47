"""Makes Megatron-SWIFT's own loop drive the same lifecycle as a `transformers.Trainer` does.

Read `loop` first, then `steps` (the plan and the position). `trial` is for `tune`.
"""

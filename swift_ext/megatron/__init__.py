"""Has Megatron-SWIFT's own loop drive the same lifecycle as a `transformers.Trainer` does."""

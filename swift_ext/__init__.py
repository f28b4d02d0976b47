"""The ms-swift adapter: a plugin file that switches trainfeed on, and the patches for the runs that name it.

Read `register` first, then `patches`, which lists every patch, and `framework`. Then read `data` and `video`.
`rollouts` is for GRPO and GKD, `megatron` for Megatron-SWIFT, and `commands` for the `trainfeed` command.
"""

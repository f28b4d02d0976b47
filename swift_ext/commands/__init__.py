"""ms-swift's part of the commands.

Read `preflight` and `orders` (`check`, `prepare`), then `show` and `video_limits`, then `tune` and `tune_megatron`.
"""

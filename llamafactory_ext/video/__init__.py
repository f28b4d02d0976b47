"""Makes LLaMA-Factory's plugins read media through trainfeed.

Read `av_facade` first: it puts our reader in place of PyAV. Then `media_hooks`, `fit_videos` and `families`.
"""

"""Reads video during a run: with the run's settings, with retries and caches, and on behalf of other libraries.

Read `session` first. It has the table of patches in shared libraries, and installs `qwen_utils`, `hf_hooks` and
`uint8`. Then read `reader`, which opens every video, using `retries` and `cache/`, and reports what it did through
`recording`. `media_files` and `audio_spans` handle archives, images and audio.
"""

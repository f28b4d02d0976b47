"""Reads video during a run: with the run's settings, with retries and caches, and on behalf of other libraries.

Read `session` first, which installs `hooks/` and `uint8/`. Then read `reader`, which opens every video, using `retries`
and `cache/`, and reports what it did through `recording`. `other_media`, `audio_spans` and `archive_media` handle
images, audio and archives. `tokenized_videos` and `on_disk` help to detect a changed file, and `own_readers` detects a
template that does not use our reader.
"""

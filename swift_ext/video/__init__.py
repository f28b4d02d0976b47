"""Makes ms-swift's templates read media through trainfeed.

Read `video_hooks` first, then `decode_helpers`, `media_hooks`, `segment_hooks` and `fit_videos`. `families` and
`omni_v3` fix single model families. The patches of qwen-vl-utils' reader are in `trainfeed.reading.hooks`.
"""

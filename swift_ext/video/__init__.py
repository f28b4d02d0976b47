"""Makes ms-swift's templates read media through trainfeed.

Read `video_hooks` first, then `decode_helpers`, `audio_hooks` and `fit_videos`. `families` fixes single model
families. The patches of qwen-vl-utils' reader are in `trainfeed.reading.qwen_utils`.
"""

"""Makes a model see the same frames at inference as in training.

Read `record` (the file `trainfeed_video.json`), `limits` (what it may say about a framework), then `as_trained` (how
it joins with what the user sets).
"""

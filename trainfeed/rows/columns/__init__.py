"""Handles media columns. Read in any order: `video_bytes`, `video_names` and `unread`."""

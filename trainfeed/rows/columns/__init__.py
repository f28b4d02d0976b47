"""Handles media columns. Read in any order: `video_bytes`, `frame_lists`, `fitted_names` and `unread`."""

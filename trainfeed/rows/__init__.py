"""Tracks where each row of the data came from, whether it can be used, and what happened to it.

Read `row_ids` and `data_files` first, then `events` and `row_errors`. `preprocessing/` follows rows through dataset
maps, `samples` gives them to the loader, `totals` counts them and `ledger` logs them. `media_columns` handles video
bytes and unread columns. `fit_videos` shrinks videos to the length limit, and `video_names` puts the result in a name.
"""

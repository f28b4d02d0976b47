"""Implements `group_by_video`: rows that start with the same video share a forward pass, which computes it once.

Read `keys` (which rows share a video), `order` (an epoch), `passes` (a step), `weights` (the loss), then `grouper`.
"""

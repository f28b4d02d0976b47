"""Follows each row from its file to the dataset that ms-swift's trainer gets.

Read `dataset_hooks` first, then `preprocessing` and `columns`. `streamed_packs` is for packed streams.
"""

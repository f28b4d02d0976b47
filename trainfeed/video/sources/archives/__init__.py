"""Finds files in zip, tar and tar.gz archives by the paths that rows give, and reads them without unpacking.

Start with `lookup`. Indexing goes through `volumes`, `indexing`, `zip_format` or `tar_format` (which list `entries`)
and `index_files`. Reading goes through `matching`, `members`, `contents` and `gzip_seek`.
"""

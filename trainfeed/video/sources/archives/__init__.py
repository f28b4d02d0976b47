"""Finds files in zip, tar and tar.gz archives by the paths that rows give, and reads them without unpacking.

Start with `lookup`. `index` stores what `zip_format` and `tar_format` list, and `volumes` joins an archive that was
split. `members` reads a file, through `contents`.
"""

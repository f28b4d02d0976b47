"""Files inside zip, tar and tar.gz archives, found by the paths that rows give and read where they lie."""

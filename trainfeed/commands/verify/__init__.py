"""`trainfeed verify`: runs the first steps of a config with and without trainfeed, and compares them.

`command` starts the runs and compares them, with `fingerprints` and `causes`. `in_run` records them from inside.
"""

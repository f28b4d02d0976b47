"""Finds a video's bytes and opens them: on disk, on a server, in a table or in an archive.

Start with `source` and `read_errors`. `fragments` and `places` parse a video's name. `stored` is the interface
of a file with no plain path, which `remote` (with `object_stores`), `arrow_refs` and `archives/` implement.
"""

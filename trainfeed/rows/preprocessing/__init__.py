"""Follows each row through the framework's dataset maps, and records which rows were dropped or changed.

Read `provenance` first. `row_map` runs in a map's workers, and `traced_map` in the main process.
`streamed` does the same job for a stream.
"""

"""Avoids decoding the same frames twice.

A read tries `recent_reads` (this process's memory), then `frame_cache` (on disk, in the format of `entries`), and then
`coordination` (another worker that is decoding the same frames now).
"""

"""Avoids decoding the same frames twice.

A read tries this process's last reads (`shared_reads`), then `frame_cache` (on disk, in the format of `entries`), and
then another worker that is decoding the same frames now (`shared_reads` again).
"""

"""Loads streaming datasets, so that each row is trained or reported, and a resume continues at the right row.

Read `batches` (in the workers), `rounds` (one batch for each rank), then `stream_loader` (which ranks read).
"""

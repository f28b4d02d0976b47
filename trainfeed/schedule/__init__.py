"""Computes the steps of a run, with no I/O and no torch.

Read `layout` (one epoch's batches, and the progress through them), then `plan` (steps and saves).
"""

"""Computes the steps of a run, with no I/O and no torch.

Read `layout` (one epoch's batches), `plan` (steps and saves), then `position` (resuming).
"""

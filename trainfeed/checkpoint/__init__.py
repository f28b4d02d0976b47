"""Saves checkpoints that a kill cannot corrupt, and resumes with exactly the rows that are left.

For saving, read `atomic`, `saving` and `run_state`. For resuming, read `resume`, `data_state` and `step_offset`.
`engines` and `output_lock` refuse a run that cannot resume, or whose folder is in use.
"""

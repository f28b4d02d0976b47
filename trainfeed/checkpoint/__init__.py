"""Saves checkpoints that a kill cannot corrupt, and resumes with exactly the rows that are left.

For saving, read `atomic` and `saving`. For resuming, read `resume` and `data_state`. `guards` refuses a run that cannot
resume, or whose folder is in use.
"""

"""Counts and logs what happened to each row, and stops a run that has too many bad rows.

Read `preprocessing_summary`, `totals` and `bad_rows` first, then `ledger`, which uses them. `predictions` is separate.
"""

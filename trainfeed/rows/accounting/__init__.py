"""Counts and logs what happened to each row, and stops a run that has too many bad rows.

Read `totals` first, then `ledger`, which logs them and lists the bad rows. `predictions` is separate.
"""

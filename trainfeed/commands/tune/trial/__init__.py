"""The code that runs inside a trial's own processes.

`supervisor` starts and ends them. Read `probe` next: it measures the steps, and reports through `channel`.
"""

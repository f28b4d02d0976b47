"""The code that runs inside a trial's own processes.

`supervisor` starts and ends them. Read `probe` next: it measures the steps and, with `memory`, their peaks. It reports
through `channel`. `in_trainer` connects it to a `transformers.Trainer`.
"""

"""The code that runs inside a trial's own processes.

`supervisor` starts and ends them. Read `probe` next: it measures the steps with `stress` and `memory`, and reports
through `channel`. `in_trainer` connects it to a `transformers.Trainer`.
"""

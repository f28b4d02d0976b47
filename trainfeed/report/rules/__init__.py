"""Finds the causes of lost time in a run's logs. Each finding has a cost, its evidence, and advice.

Read `evidence` first: every rule takes an `Evidence`, named `seen`. `findings` runs the rules and gives the verdict.
The rules are in `data` (waiting for batches, and what they hold) and `hardware` (memory, cores and GPUs).
"""

"""The `trainfeed` commands. They work on a config, a run's logs or an environment, and save no model.

Read `job` (a loaded config) and `survey` (builds every sample) first, and then `check` and `prepare`, which use them.
`report`, `doctor`, `show/` and `tune/` can each be read alone. `verify/` builds on `tune/`. `progress` prints
what a slow command is doing.
"""

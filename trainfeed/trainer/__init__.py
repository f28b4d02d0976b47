"""Connects trainfeed to a `transformers.Trainer`.

Read `attachment` (the entry point), `patches` (the table of what we patch), `callback`, `plan_enforcer` with
`loader_setup`, and `lifecycle`, which needs no Trainer. Then read `step` and `evaluation`. Each other module is one
guard, option or fix.
"""

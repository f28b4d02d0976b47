"""Implements `balance_steps`: moves samples within an optimizer step, so that ranks wait less for each other.

Read `arrange` (the algorithm), `loss_rules` (what may move), `lengths` (its input), then `balancer`.
"""

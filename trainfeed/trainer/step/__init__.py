"""Runs inside each optimizer step: times the micro-batches, keeps fillers out of the loss, and checks the gradient.

Read `micro_batches` first. Then read how fillers add nothing: in a batch (`losses`) and as a whole step
(`empty_steps`). `gradient_guard` can be read alone.
"""

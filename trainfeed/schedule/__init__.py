"""The arithmetic of a run: the layout of an epoch, the plan and the position. No I/O and no torch."""

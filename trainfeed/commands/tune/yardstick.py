"""Measures how fast the CPU core is at this moment, inside a trial that has no GPU.

A virtual machine's cores can be half as fast for seconds at a time, when a neighbour is busy. That would decide between
two configs. A GPU is not shared in that way, so its steps are taken as they are.
"""

import statistics
import time

import torch

_ROUNDS, _OPERATIONS = 5, 40


def read(device: torch.device) -> float:
    """Return the time of a fixed piece of work. Only the ratio of two readings has a meaning.

    It is this thread's own time, so a config whose workers take the core from the loop still pays for that.
    """
    if device.type != "cpu":
        return 1.0
    return statistics.median(_round_s() for _ in range(_ROUNDS))


def _round_s() -> float:
    values, began = torch.ones(32, 32), time.thread_time()  # too small for a second thread
    for _ in range(_OPERATIONS):
        values = (values @ values).tanh() / 32 + 0.1
    return max(time.thread_time() - began, 1e-9)

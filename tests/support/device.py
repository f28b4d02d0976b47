"""Puts runs on the stand-in device, a strict accelerator that is written in Python over host memory."""

import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("stand_in_device")
TYPE = "npu"
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def environment():
    """Return the variables that give a new process the stand-in device, with Ascend's limit of 8 dimensions."""
    return {"PYTHONPATH": f"{FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}", "STANDIN_MAX_DIMS": "8"}


def use_device(lab):
    """Put the lab's later runs on the device: forked ones, real launches, and the processes that either starts."""
    lab.side_packages = [*lab.side_packages, FOLDER]
    lab.environment.update(environment())
    lab.ddp_backend = None  # accelerate then chooses the device's own
    # DDP's search for unused parameters pins memory from C++, which a device written in Python cannot serve.
    lab.arguments.update(use_cpu=False, ddp_find_unused_parameters=False)
    if lab.is_swift:  # or `torch_dtype: float32` turns fp16 on
        lab.arguments.update(fp16=False, bf16=False)


def counts_by_step(run, prefix, rank=0):
    """Return what the device counted in each step but the last, from its first pass to the next step's first pass.

    `prefix` chooses the counts: "wait" for the times that the host waited, or "bytes" for what was sent."""
    starts = {}
    for event in run._events:
        if event["kind"] == "train" and event["rank"] == rank:
            chosen = {name: count for name, count in event["device_counts"].items() if name.startswith(prefix)}
            starts.setdefault(event["step"], Counter(chosen))
    return {step: starts[step + 1] - counts for step, counts in starts.items() if step + 1 in starts}


@contextmanager
def counting_waits(device):
    """Give a function that returns how often this process has waited for a GPU, or the stand-in, in the block."""
    import torch

    if device == TYPE:
        counts = sys.modules["torch_npu"].counts
        before = Counter(counts)
        yield lambda: sum(count for name, count in (counts - before).items() if name.startswith("wait"))
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing CUDA operation" in str(warning.message) for warning in seen)
        finally:
            torch.cuda.set_sync_debug_mode("default")

"""Measure what trainfeed itself costs: in each step, in the background, and at every start of Python."""

import contextlib
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers

import trainfeed
from trainfeed.monitor.resources import ResourceSampler

STEPS, REPEATS = 1000, 7
MODES = {"stock": None, "timing off": {"timing": False}, "timing on": {}}


class Nothing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {"loss": self.weight * 1}


def step_seconds(settings):
    rows = [{"input_ids": torch.ones(64, dtype=int), "labels": torch.ones(64, dtype=int)}] * STEPS
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **options)
        trainer = transformers.Trainer(Nothing(), arguments, train_dataset=rows)
        if settings is not None:
            trainfeed.attach(trainer, **settings)
        started = time.perf_counter()
        trainer.train()
        return (time.perf_counter() - started) / STEPS


def hook_seconds():
    log = subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True, text=True).stderr
    return int(re.search(r"(\d+) \| +trainfeed_hook", log)[1]) / 1e6


def main():
    runs = [{mode: step_seconds(settings) for mode, settings in MODES.items()} for _ in range(REPEATS)]
    for mode in MODES:
        print(f"A step, {mode}: {statistics.median(run[mode] for run in runs) * 1000:.2f} ms")
    sampler, started = ResourceSampler(None, int, []), time.perf_counter()
    for _ in range(100):
        sampler.read()
    print(f"A resource sample: {(time.perf_counter() - started) * 10:.2f} ms")
    print(f"The start-up hook: {statistics.median(hook_seconds() for _ in range(21)) * 1000:.2f} ms")


if __name__ == "__main__":
    main()

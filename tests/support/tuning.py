"""Two stand-ins for the launch of a trial: a machine made of formulas, and the lab's forks of a real framework."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import yaml

from support.lab import IS_SWIFT_3, TESTS
from trainfeed import cli
from trainfeed.commands.tune import command, launch
from trainfeed.commands.tune.records import EVENTS_FILE, Facts, Gauge, Step
from trainfeed.commands.tune.trial import supervisor
from trainfeed.runtime import json_files

START = """\
# Mine.
model_name_or_path: tiny
do_train: true
output_dir: saves/run
per_device_train_batch_size: 1  # it was all that fitted
gradient_accumulation_steps: 32
trainfeed: true
"""


def tune(config, out, launch, minutes=60, **options):
    request = command.TuneRequest(config, out, minutes, **options)
    return command.tune(request, cli.adapter_of(config, request.overrides), time.monotonic(), launch)


def values_in(path):
    return yaml.safe_load(path.read_text())


@dataclass
class Machine:
    """Runs a LLaMA-Factory config of 32 samples a step, in no time. Memory is in hundredths of the limit."""

    overhead_s: float = 0.02  # of each batch
    sample_s: float = 0.005
    padding: float = 0.0  # the cost of each doubling of the batch
    recomputation: float = 1.3
    eager: float = 1.15
    build_s: float = 0.0  # of a step
    memory: tuple = (20, 0.5, 1)  # the model; a sample with recomputation; one without
    jitter: float = 0.0
    facts: dict = field(default_factory=dict)
    spoil: object = None  # called with each trial and its config, to change the outcome
    configs: list = field(default_factory=list)
    seed: int = 0

    def step_s(self, batch, recomputes, is_eager=False):
        compute = 32 / batch * self.overhead_s + 32 * self.sample_s * (1 + self.padding) ** (batch.bit_length() - 1)
        return compute * (self.recomputation if recomputes else 1) * (self.eager if is_eager else 1)

    def used(self, batch, recomputes):
        return self.memory[0] + batch * self.memory[1 if recomputes else 2]

    @staticmethod
    def settings(config):
        recomputes = not config.get("disable_gradient_checkpointing")
        return config["per_device_train_batch_size"], recomputes, config.get("flash_attn") == "disabled"

    def trial(self, trial, config):
        self.configs.append(config)
        batch, recomputes, is_eager = self.settings(config)
        workers = config.get("dataloader_num_workers", 0)
        facts = Facts(
            device="cpu",
            ranks=1,
            processes=1,
            batch=batch,
            accumulation=config["gradient_accumulation_steps"],
            samples=640,
            drops_last=False,
            weighting="tokens",
            weighting_why="",
            workers=workers,
            prefetch=config.get("dataloader_prefetch_factor"),
            most_workers=8,
            attention="eager" if is_eager else "sdpa",
            recomputation="full" if recomputes else None,
            has_videos=False,
            can_sample_fast=True,
            has_dropout=False,
            is_half_precision=False,
            heavy=[3, 2, 1],
            heaviest_rows="rows.jsonl row 4",
        )
        trial.facts, trial.loss, trial.gradient_norm = dataclasses.replace(facts, **self.facts), 2.5, 0.7
        trial.outcome = "out of memory" if self.used(batch, recomputes) > 100 else "ran"
        if trial.outcome == "ran":
            trial.memory = Gauge("memory", round(self.used(batch, recomputes) * 2**24), 100 * 2**24)
            compute_s = self.step_s(batch, recomputes, is_eager)
            chance = random.Random(f"{self.seed} {len(self.configs)}")
            wait_s = max(self.build_s / workers - compute_s, 0) if workers else self.build_s
            for number in range(4, 12):
                seconds = compute_s * chance.gauss(1, self.jitter) + wait_s
                trial.steps.append(Step(number, "timed", seconds, wait_s, self.build_s, 32, f"rows {number}", 3200))
        if self.spoil:
            self.spoil(trial, config)
        return trial

    def __call__(self, trial, command, folder, spec, limit_s, patience_s):
        self.trial(trial, values_in(folder / "config.yaml"))


def stock_command(lab, config):
    return (
        ["swift", "sft", *["--config"] * IS_SWIFT_3, config] if lab.is_swift else ["llamafactory-cli", "train", config]
    )


@dataclass
class Forks:
    """The framework's real entry point, without the seconds that its imports take."""

    lab: object
    ranks: int = 1
    is_megatron: bool = False
    runs: list = field(default_factory=list)

    def __call__(self, trial, command, folder, spec, limit_s, patience_s):
        spec.least_s = 0
        words = stock_command(self.lab, command[-1])
        if "rlhf" in command:
            words[1] = "rlhf"
        if self.is_megatron:
            words = ["python", TESTS / "support" / "megatron_on_cpu.py", command[-1]]
        run = self.lab.run(words, None, self.ranks, launch.environment_for(folder, spec), ok=None, name="trial")
        self.runs.append(run)
        (folder / launch.LOG_FILE).write_text(run.log)
        for event in json_files.JsonLinesLog(folder / EVENTS_FILE).new_lines():
            launch.enter(trial, event)
        if trial.outcome == "crashed":
            launch.explain_end(trial, run.code % 256, folder / launch.LOG_FILE)


def fork_trials(interrupts):
    """Inside a forked `trainfeed` command: have it fork its trials too, since the framework is imported already.

    With `interrupts`, Ctrl-C is pressed as the second trial of `tune` starts.
    """
    from support import entry

    @contextlib.contextmanager
    def supervised(words, environment, log):
        if interrupts and log.parent.name == "2":
            raise KeyboardInterrupt
        start = ["swift", *words[3:]] if "swift.cli.main" in words else ["llamafactory-cli", *words[3:]]
        arguments = start, environment, os.getcwd(), log, None
        process = multiprocessing.get_context("fork").Process(target=entry.main, args=arguments)
        process.start()
        try:
            yield SimpleNamespace(poll=lambda: process.exitcode)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.join()

    supervisor.supervised = supervised

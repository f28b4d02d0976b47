"""Measure what `trainfeed tune` gains, starting from batch 1, accumulation 32 and gradient checkpointing on.

Its choice is timed separately, in ordinary runs. So is every other config that it could have chosen.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import yaml

from swift_ext.register import PLUGIN
from trainfeed.demo.comparison import pick_framework
from trainfeed.demo.inputs import tiny_config, write_rows

ROWS, STEP_ROWS = 3200, 32
WARM_UP, GRID_STEPS, FINAL_STEPS, FINALISTS = 2, 7, 62, 6
BATCHES, WORKERS = (1, 2, 4, 8, 16, 32), (0, 1)
CHECKPOINTING = {
    "llamafactory": ("disable_gradient_checkpointing", {"on": False, "off": True}),
    "swift": ("gradient_checkpointing", {"on": True, "off": False}),
}
ATTENTION = {
    "llamafactory": ("flash_attn", {"sdpa": "sdpa", "eager": "disabled"}),
    "swift": ("attn_impl", {"sdpa": "sdpa", "eager": "eager"}),
}
ENTRIES = {"llamafactory": "llamafactory.train.tuner", "swift": "swift.pipelines.train.sft"}


class Point(NamedTuple):
    batch: int = 1
    workers: int = 0
    checkpointing: str = "on"
    attention: str = "sdpa"

    def settings(self, framework):
        checkpointing, attention = CHECKPOINTING[framework], ATTENTION[framework]
        settings = {
            "per_device_train_batch_size": self.batch,
            "gradient_accumulation_steps": STEP_ROWS // self.batch,
            "dataloader_num_workers": self.workers,
            checkpointing[0]: checkpointing[1][self.checkpointing],
            attention[0]: attention[1][self.attention],
        }
        if self.workers:
            settings["dataloader_prefetch_factor"] = max(STEP_ROWS // self.batch, 2)
        return settings


def make_rows(file):
    chance = random.Random(0)

    def turn(role, shortest, longest):
        return {"role": role, "content": "".join(chance.choices("abcdefgh ", k=chance.randint(shortest, longest)))}

    return write_rows(file, [{"messages": [turn("user", 8, 40), turn("assistant", 4, 16)]} for _ in range(ROWS)])


def starting_config(framework, folder):
    from trainfeed.demo.models import make_model

    model, rows = make_model("text", folder / "model"), make_rows(folder / "rows.jsonl")
    start = {**tiny_config(framework, "text", model, rows, folder / "output"), **Point().settings(framework)}
    if framework == "llamafactory":
        return {**start, "trainfeed": True, "default_system": "s", "cutoff_len": 128}
    own = {"custom_register_path": str(PLUGIN), "system": "s", "max_length": 128, "load_from_cache_file": True}
    return {**start, **own}


def take_turns(pipe):
    """Make each step wait for its turn, and then send its seconds."""
    from trainfeed.trainer.lifecycle import Lifecycle

    end_step, began = Lifecycle.end_step, time.perf_counter()

    def end_step_and_wait(*args, **kwargs):
        nonlocal began
        end_step(*args, **kwargs)
        pipe.send(time.perf_counter() - began)
        pipe.recv()
        began = time.perf_counter()

    Lifecycle.end_step = end_step_and_wait


def train_here(framework, file, pipe):
    with open(file.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    take_turns(pipe)
    sys.argv = ["train", str(file)]
    if framework == "llamafactory":
        sys.modules[ENTRIES[framework]].run_exp()
    else:
        arguments = [str(file)]
        importlib.import_module("swift.cli.main").parse_yaml_args(arguments)
        sys.argv[1:] = arguments
        runpy.run_module("swift.cli.sft", run_name="__main__")


def import_once(framework):
    """Import the framework here, so that each run, which is a fork, starts in a second or two."""
    for module in (ENTRIES[framework], "transformers.models.qwen2.modeling_qwen2", "torch._dynamo"):
        importlib.import_module(module)
    if framework == "llamafactory":  # it imports every model's config
        sys.modules["transformers"].AutoModelForImageTextToText._model_mapping.keys()
    gc.freeze()


class Run:
    """An ordinary run, which takes a step when it is told to."""

    def __init__(self, framework, config, steps, folder):
        self.output, self.steps, self.seconds = Path(tempfile.mkdtemp(dir=folder)), steps, []
        saving = {"save_strategy": "steps", "save_steps": steps}
        file = self.output.with_suffix(".yaml")
        file.write_text(yaml.safe_dump({**config, "output_dir": str(self.output), "max_steps": steps, **saving}))
        forks = multiprocessing.get_context("fork")
        self._pipe, other_end = forks.Pipe()
        self._process = forks.Process(target=train_here, args=(framework, file, other_end))
        self._process.start()
        other_end.close()

    def wait(self):
        self.seconds.append(self._pipe.recv())

    def go(self):
        self._pipe.send(None)

    def end(self):
        self._process.join()
        assert self._process.exitcode == 0, self.output.with_suffix(".log").read_text()[-3000:]

    @property
    def step_s(self):
        return statistics.fmean(self.seconds[WARM_UP:])

    def tokens(self):
        lines = (self.output / "trainfeed" / "steps.jsonl").read_text().splitlines()
        return [json.loads(line)["tokens"] for line in lines]

    def losses(self):
        state = json.loads((self.output / f"checkpoint-{self.steps}" / "trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def race(framework, configs, steps, folder):
    """Run the configs with their steps in turns, since a shared machine's speed changes from second to second."""
    runs = {name: Run(framework, config, steps, folder) for name, config in configs.items()}
    order, chance = list(runs.values()), random.Random(0)
    for run in order:
        run.wait()
    for _ in range(steps - 1):
        chance.shuffle(order)
        for run in order:
            run.go()
            run.wait()
    for run in order:
        run.go()
    for run in order:
        run.end()
    return runs


def compare_with_start(framework, start, fast, folder):
    before, after = race(framework, {"start": start, "fast": fast}, FINAL_STEPS, folder).values()
    assert before.tokens() == after.tokens()
    drift = max(abs(one / other - 1) for one, other in zip(before.losses(), after.losses(), strict=True))
    print(
        f"{framework}: {1000 * before.step_s:.0f} ms a step, then {1000 * after.step_s:.0f} ms: "
        f"{before.step_s / after.step_s:.2f}x, with the same tokens in each step and losses within {drift:.1e}",
        flush=True,
    )


def compare_with_grid(framework, start, fast, trials, folder):
    points = itertools.starmap(Point, itertools.product(BATCHES, WORKERS, ("on", "off"), ("sdpa", "eager")))
    configs = {point: {**start, **point.settings(framework)} for point in points}
    chosen = next((point for point, config in configs.items() if config == fast), "the choice")
    # A few steps cannot name the winner, so the leaders race again, beside the choice.
    leaders = ranked(race(framework, configs, GRID_STEPS, folder))[:FINALISTS]
    print("Again:")
    finals = race(framework, {chosen: fast, **{point: configs[point] for point in leaders}}, FINAL_STEPS, folder)
    ratio = finals[chosen].step_s / finals[ranked(finals)[0]].step_s
    print(f"tune chose {chosen} in {trials} trials of {len(configs)}. It takes {ratio:.3f} times as long as the best")


def ranked(runs):
    names = sorted(runs, key=lambda name: runs[name].step_s)
    print("\n".join(f"  {name}: {1000 * runs[name].step_s:.1f} ms" for name in names), flush=True)
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="5")
    parser.add_argument("--grid", action=argparse.BooleanOptionalAction, default=True, help="also try everything")
    parser.add_argument("--folder", type=Path, help="keep the files here. If it has a search, that is not run again")
    args, framework = parser.parse_args(), pick_framework(None)
    with contextlib.nullcontext(args.folder) if args.folder else tempfile.TemporaryDirectory() as name:
        folder = Path(name).absolute()
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "cache"), MODELSCOPE_CACHE=str(folder / "cache"))
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        config, out = folder / "start.yaml", folder / "tuned"
        is_new = not out.exists()
        if is_new:
            config.write_text(yaml.safe_dump(starting_config(framework, folder)))
            command, began = ["trainfeed", "tune", config, "--minutes", args.minutes, "--out", out], time.monotonic()
            subprocess.run([sys.executable, "-m", *command], check=True)
            print(f"tune took {time.monotonic() - began:.0f} s", flush=True)
        start, fast = (yaml.safe_load(file.read_text()) for file in (config, out / "fast.yaml"))
        import_once(framework)
        if is_new or not args.grid:
            compare_with_start(framework, start, fast, folder)
        if args.grid:
            trials = json.loads((out / "trials.json").read_text())["trials"]
            compare_with_grid(framework, start, fast, sum("offer" not in trial["choice"] for trial in trials), folder)


if __name__ == "__main__":
    try:
        main()
    finally:
        for process in multiprocessing.active_children():  # after an error, they would wait for their turns
            process.kill()

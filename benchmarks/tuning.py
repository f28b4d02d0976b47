"""What `trainfeed tune` gains from batch 1, accumulation 32 and recomputation on, in this framework.

Its choice is timed apart from it, in ordinary runs. So is every other config that it could have chosen.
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
from trainfeed.demo.configs import tiny_config, write_rows

ROWS, STEP_ROWS, STEPS, WARM_UP = 3200, 32, 14, 2
FINALISTS, FINAL_ROUNDS = 4, 5
BATCHES, WORKERS = (1, 2, 4, 8, 16, 32), (0, 1)
RECOMPUTATION = {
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
    recomputation: str = "on"
    attention: str = "sdpa"

    def settings(self, framework):
        recomputation, attention = RECOMPUTATION[framework], ATTENTION[framework]
        settings = {
            "per_device_train_batch_size": self.batch,
            "gradient_accumulation_steps": STEP_ROWS // self.batch,
            "dataloader_num_workers": self.workers,
            recomputation[0]: recomputation[1][self.recomputation],
            attention[0]: attention[1][self.attention],
        }
        if self.workers:
            settings["dataloader_prefetch_factor"] = max(STEP_ROWS // self.batch, 2)
        return settings


class Timing(NamedTuple):
    step_s: float  # the median
    tokens: list[int]  # of each step
    losses: list[float]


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


def train_here(framework, file):
    with open(file.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.argv = ["train", str(file)]
    if framework == "llamafactory":
        sys.modules[ENTRIES[framework]].run_exp()
    else:
        arguments = [str(file)]
        importlib.import_module("swift.cli.main").parse_yaml_args(arguments)
        sys.argv[1:] = arguments
        runpy.run_module("swift.cli.sft", run_name="__main__")


def import_once(framework):
    """So that each run, which is a fork, starts in a second or two."""
    for module in (ENTRIES[framework], "transformers.models.qwen2.modeling_qwen2", "torch._dynamo"):
        importlib.import_module(module)
    if framework == "llamafactory":  # it imports every model's config
        sys.modules["transformers"].AutoModelForImageTextToText._model_mapping.keys()
    gc.freeze()


def time_apart(framework, config, folder):
    output = Path(tempfile.mkdtemp(dir=folder))
    config = {**config, "output_dir": str(output), "max_steps": STEPS, "save_strategy": "steps", "save_steps": STEPS}
    (file := output.with_suffix(".yaml")).write_text(yaml.safe_dump(config))
    process = multiprocessing.get_context("fork").Process(target=train_here, args=(framework, file))
    process.start()
    process.join()
    assert process.exitcode == 0, file.with_suffix(".log").read_text()[-3000:]
    steps = [json.loads(line) for line in (output / "trainfeed" / "steps.jsonl").read_text().splitlines()]
    history = json.loads((output / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())["log_history"]
    seconds = statistics.median(step["wall_s"] for step in steps[WARM_UP:-1])
    return Timing(seconds, [step["tokens"] for step in steps], [entry["loss"] for entry in history if "loss" in entry])


def compare_with_start(framework, start, fast, folder):
    runs = [time_apart(framework, config, folder) for _ in range(3) for config in (start, fast)]
    assert runs[0].tokens == runs[1].tokens
    drift = max(abs(one / other - 1) for one, other in zip(runs[0].losses, runs[1].losses, strict=True))
    before, after = (statistics.median(run.step_s for run in runs[first::2]) for first in (0, 1))
    print(
        f"{framework}: {1000 * before:.0f} ms a step, then {1000 * after:.0f} ms: {before / after:.2f}x, "
        f"with the same tokens in each step and losses within {drift:.1e}"
    )


def compare_with_grid(framework, start, fast, trials, folder):
    points = itertools.starmap(Point, itertools.product(BATCHES, WORKERS, ("on", "off"), ("sdpa", "eager")))
    configs = {point: {**start, **point.settings(framework)} for point in points}
    seconds = {}
    for point, config in configs.items():
        seconds[point] = time_apart(framework, config, folder).step_s
        print(f"  {point}: {1000 * seconds[point]:.1f} ms", flush=True)
    # One time each is too noisy to name a winner, so the leaders are timed again, in turns with the choice.
    chosen = next((point for point, config in configs.items() if config == fast), "the choice")
    finalists = {chosen: fast, **{point: configs[point] for point in sorted(seconds, key=seconds.get)[:FINALISTS]}}
    again = {name: [] for name in finalists}
    for _, name in itertools.product(range(FINAL_ROUNDS), finalists):
        again[name].append(time_apart(framework, finalists[name], folder).step_s)
    for name, values in again.items():
        print(f"  again, {name}: {', '.join(f'{1000 * value:.1f}' for value in values)} ms")
    print(f"tune chose {chosen} in {trials} trials, against {len(configs)}")
    for summary in (statistics.median, min):
        times = {name: summary(values) for name, values in again.items()}
        print(
            f"  by the {summary.__name__}, it takes {times[chosen] / min(times.values()):.3f} times as long as the best"
        )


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
    main()

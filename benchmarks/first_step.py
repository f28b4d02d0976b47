"""Measure the time from the command to the end of the first optimizer step, stock against trainfeed.

The method:
- Each row names a 720p video under a name of its own, and every run starts with empty caches. The names are symbolic
  links to one file. trainfeed knows a file by its path, so it probes each. The page cache is warm for both sides.
- Both sides run the stock command line with the same config. LLaMA-Factory tokenizes on every core. ms-swift has
  its defaults, with which it opens no video before the first batch.
- One untimed run of a few rows warms the imports. Then the sides take turns, and each one's median is given.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from samples import OPTIONS, sample

from swift_ext.register import PLUGIN
from trainfeed.demo.comparison import pick_framework
from trainfeed.demo.inputs import tiny_config, write_rows
from trainfeed.demo.models import make_model
from trainfeed.runtime import machine

ROWS = {"llamafactory": 10_000, "swift": 200_000}
TURNS = [{"role": "user", "content": "<video>What happens?"}, {"role": "assistant", "content": "This."}]
STOPWATCH = """
import os, sys, time, trainfeed_hook

def watch(module):
    stock = module.CallbackHandler.on_step_end

    def on_step_end(*args, **kwargs):
        with open(os.environ["FIRST_STEP_FILE"], "w") as file:
            print(time.time(), "trainfeed.trainer.lifecycle" in sys.modules, file=file)
        return stock(*args, **kwargs)

    module.CallbackHandler.on_step_end = on_step_end

trainfeed_hook.when_imported("transformers.trainer_callback", watch)
"""


def make_rows(folder, name, count, video):
    paths = [folder / name / str(number // 1000) / f"{number}.mp4" for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(video)
    return write_rows(folder / f"{name}.jsonl", [{"messages": TURNS, "videos": [str(path)]} for path in paths])


def first_step_seconds(framework, folder, model, rows, plugin):
    run = Path(tempfile.mkdtemp(dir=folder))
    config = {**tiny_config(framework, "qwen3vl", model, rows, run / "out"), "max_steps": 1}
    command = ["swift.cli.main", "sft"] if framework == "swift" else ["llamafactory.cli", "train"]
    if framework == "llamafactory":
        config["preprocessing_num_workers"] = machine.cores()
    if plugin:
        config.update({"custom_register_path": str(PLUGIN)} if framework == "swift" else {"trainfeed": True})
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRAINFEED_")}
    environment.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        FIRST_STEP_FILE=str(run / "stepped"),
        HF_HOME=str(run),
        MODELSCOPE_CACHE=str(run),
        HF_HUB_OFFLINE="1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        VIDEO_MIN_TOKEN_NUM="4",  # these two keep ms-swift's one step small
        VIDEO_MAX_TOKEN_NUM="64",
    )
    started = time.time()
    with open(run / "log", "w") as log:
        subprocess.run([sys.executable, "-m", *command, run / "config.yaml"], env=environment, stdout=log, stderr=log)
    if not (run / "stepped").exists():
        sys.exit(f"The run took no step. Its log ends:\n{(run / 'log').read_text()[-3000:]}")
    ended, was_on = (run / "stepped").read_text().split()
    assert was_on == str(plugin)
    return float(ended) - started


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, parents=[OPTIONS], formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, help="default: 10,000 in LLaMA-Factory, 200,000 in ms-swift")
    parser.add_argument("--video", type=Path, help="name this file in each row, in place of the 10 s sample")
    parser.set_defaults(repeats=1)
    args, framework = parser.parse_args(), pick_framework(None)
    count, video = args.rows or ROWS[framework], (args.video or sample("10s", args.footage)).absolute()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sitecustomize.py").write_text(STOPWATCH)
        model = make_model("qwen3vl", folder / "model", real_token_ids=framework == "swift")
        first_step_seconds(framework, folder, model, make_rows(folder, "few", 2, video), True)
        rows, seconds = make_rows(folder, "rows", count, video), {False: [], True: []}
        for _ in range(args.repeats):
            for plugin in seconds:
                seconds[plugin].append(first_step_seconds(framework, folder, model, rows, plugin))
    stock, ours = map(statistics.median, seconds.values())
    print(f"{framework}, {count:,} rows: stock {stock:.1f} s, trainfeed {ours:.1f} s: {ours / stock:.2f}x")


if __name__ == "__main__":
    main()

"""Measure batch inference through the `swift infer` command line, stock against trainfeed.

The method:
- Each row asks about 16 frames of a 5-minute 720p video, under a name of its own, so no row reuses another's index or
  frames. The model is the tiny Qwen3-VL, and it generates one token. So the time is that of reading and preprocessing.
- Each side is one process on one core, with the same arguments. The figure is the CPU time of all its threads, in user
  and kernel mode, while the engine answers the rows. The whole command's CPU time, with its start, is given too.
- `exact` must give the model the same number of tokens as stock, or the benchmark fails.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from first_step import make_rows
from samples import OPTIONS, sample

from swift_ext.register import PLUGIN
from trainfeed.demo.models import make_model

SIDES = ("stock", "exact", "fast")
STOPWATCH = """
import json, os, sys, time, trainfeed_hook

def watch(module):
    stock = module.TransformersEngine.infer

    def infer(*args, **kwargs):
        started = time.process_time()
        responses = stock(*args, **kwargs)
        seconds, tokens = time.process_time() - started, [response.usage.prompt_tokens for response in responses]
        with open(os.environ["INFERENCE_FILE"], "w") as file:
            json.dump([seconds, tokens, "trainfeed.reading.reader" in sys.modules], file)
        return responses

    module.TransformersEngine.infer = infer

trainfeed_hook.when_imported("swift.infer_engine.transformers_engine", watch)
"""


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder, model, rows, side):
    """Return the CPU seconds of the answers and of the whole command, and the tokens of each prompt."""
    run = Path(tempfile.mkdtemp(dir=folder))
    flags = {"model": model, "model_type": "qwen3_vl", "template": "qwen3_vl", "torch_dtype": "float32", "use_hf": True}
    flags.update(val_dataset=rows, result_path=run / "results.jsonl", max_new_tokens=1)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRAINFEED_")}
    environment.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        INFERENCE_FILE=str(run / "measured"),
        HF_HOME=str(run),
        MODELSCOPE_CACHE=str(run),
        HF_HUB_OFFLINE="1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        FPS_MAX_FRAMES="16",
        VIDEO_MAX_TOKEN_NUM="256",
    )
    if side != "stock":
        flags["custom_register_path"], environment["TRAINFEED_VIDEO_SAMPLING"] = PLUGIN, side
    command = [sys.executable, "-m", "swift.cli.infer", *(f"--{name}={value}" for name, value in flags.items())]
    before = cpu_seconds_of_children()
    with open(run / "log", "w") as log:
        if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"The run failed. Its log ends:\n{(run / 'log').read_text()[-3000:]}")
    seconds, tokens, was_on = json.loads((run / "measured").read_text())
    assert was_on == (side != "stock")
    if side == "stock":
        print(*(line for line in (run / "log").read_text().splitlines() if "to read video" in line), file=sys.stderr)
    return seconds, cpu_seconds_of_children() - before, tokens


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, parents=[OPTIONS], formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=4)
    parser.set_defaults(repeats=1)
    args = parser.parse_args()
    video = sample("5min", args.footage).absolute()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {side: [] for side in SIDES}
        (folder / "sitecustomize.py").write_text(STOPWATCH)
        model = make_model("qwen3vl", folder / "model", real_token_ids=True)
        rows = make_rows(folder, "rows", args.rows, video)
        for _ in range(args.repeats):
            for side in SIDES:
                runs[side].append(measure(folder, model, rows, side))
    assert runs["exact"][0][2] == runs["stock"][0][2]
    medians = {side: [statistics.median(run[at] for run in runs[side]) for at in (0, 1)] for side in SIDES}
    print(f"{args.rows} rows of {runs['stock'][0][2][0]:,} tokens\n")
    print("| Reader | A row | Speed-up | The whole command |\n|---|---|---|---|")
    for side, (answers, whole) in medians.items():
        print(f"| {side} | {answers / args.rows:.2f} s | {medians['stock'][0] / answers:.1f}x | {whole:.0f} s |")


if __name__ == "__main__":
    main()

"""Time one optimizer step's batches through `swift sft`: three rows of 30 s at ms-swift's defaults, on one core.

The time runs from when the trainer asks for its loader until it holds all the step's batches. It includes starting the
workers and sizing the loader. Each run is a new process, and ends there: the model never runs. Needs Linux.
After each `exact` run, the bare decode of the same frames is timed as the limit.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from bare_decode import time_bare_decode
from rich.console import Console
from rich.table import Table
from samples import OPTIONS, sample

from swift_ext.register import PLUGIN
from trainfeed import probe_video
from trainfeed.demo.inputs import tiny_config, write_rows
from trainfeed.demo.models import make_model
from trainfeed.video.frame_plan import spread

TURNS = [{"role": "user", "content": "<video>What happens?"}, {"role": "assistant", "content": "This."}]
MODES = ("stock", "exact", "fast", "warm")
ROWS = 3


def prepare(folder, footage):
    """Write the rows, the model and the config. Each video is a copy, since rows of one file would share its read."""
    videos = [shutil.copy(sample("30s", footage), folder / f"video_{number}.mp4") for number in range(ROWS)]
    rows = write_rows(folder / "rows.jsonl", [{"messages": TURNS, "videos": [str(video)]} for video in videos])
    config = tiny_config("swift", "qwen3vl", make_model("qwen3vl", folder / "model"), rows, folder / "out")
    (folder / "config.yaml").write_text(yaml.safe_dump({**config, "gradient_accumulation_steps": ROWS}))
    shutil.copy(Path(__file__).with_name("one_step_probe.py"), folder / "sitecustomize.py")


def run(folder, mode):
    settings = {
        "fast": {"TRAINFEED_VIDEO_SAMPLING": "fast"},
        "warm": {"TRAINFEED_VIDEO_CACHE_DIR": str(folder / "frames")},
    }
    environment = {
        **os.environ,
        **settings.get(mode, {}),
        **dict.fromkeys(("HF_DATASETS_CACHE", "MODELSCOPE_CACHE", "TMPDIR"), str(folder)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "STEP_RESULT": str(result := folder / "result.json"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    result.unlink(missing_ok=True)
    command = [sys.executable, "-m", "swift.cli.main", "sft", folder / "config.yaml"]
    if mode != "stock":
        command += ["--custom_register_path", PLUGIN]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not result.exists():
        sys.exit(done.stdout[-3000:])
    found = json.loads(result.read_text())
    if mode == "exact":
        videos = sorted(folder.glob("video_*.mp4"))
        frames = spread(probe_video(videos[0]).num_frames, found["frames"])
        found["limit_s"] = sum(time_bare_decode(video, frames, time.process_time) for video in videos)
    print(mode, found, file=sys.stderr)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), args.footage)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        if "warm" in args.modes:
            run(folder, "warm")  # fills the cache
            os.sync()
        results = {mode: [] for mode in args.modes}
        for repeat in range(args.repeats):
            for mode in args.modes:
                if mode != "stock" or repeat == 0:  # it takes a minute
                    results[mode].append(run(folder, mode))

    def median(mode, figure):
        return statistics.median(found[figure] for found in results[mode])

    if len({str(found["shapes"]) for runs in results.values() for found in runs}) != 1:
        sys.exit(f"The batches differ in shape: {results}")
    table = Table("mode", "file to batches", "speed-up", "in the kernel", "MB a batch", "to floats, on this CPU")
    for mode in args.modes:
        seconds = median(mode, "seconds")
        ratio = f"{median('stock', 'seconds') / seconds:.1f}x" if "stock" in results else "-"
        megabytes, floats = median(mode, "bytes") / ROWS / 1e6, median(mode, "floats_s")
        kernel = median(mode, "kernel_s")
        table.add_row(mode, f"{seconds:.2f} s", ratio, f"{kernel:.2f} s", f"{megabytes:.0f}", f"{floats:.2f} s")
    Console(width=120).print(table)
    if "exact" in results:
        print(f"The limit takes {median('exact', 'limit_s'):.2f} s of CPU time. Against it, turn by turn:")
        for name, figure in (("all of exact", "cpu_s"), ("its loader worker", "worker_s")):
            ratios = sorted(found[figure] / found["limit_s"] for found in results["exact"])
            spread_of_turns = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(f"  {name}: {median('exact', figure):.2f} s, {statistics.median(ratios):.2f}x ({spread_of_turns})")


if __name__ == "__main__":
    main()

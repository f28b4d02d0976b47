"""Measure the share of each step spent waiting for data, in complete runs of this environment's framework.

The model is tiny and sleeps for each batch, as the host does while a GPU works. Every run has one loader worker.
"""

import argparse
import os
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table
from samples import OPTIONS, sample

from swift_ext.register import PLUGIN
from trainfeed.demo.comparison import pick_framework, train
from trainfeed.demo.inputs import tiny_config, write_rows
from trainfeed.demo.models import make_model

SLEEPER = """
import time, trainfeed_hook

def slow_down(module):
    step = module.Trainer.training_step
    module.Trainer.training_step = lambda *args, **kwargs: time.sleep({}) or step(*args, **kwargs)

trainfeed_hook.when_imported("transformers.trainer", slow_down)
"""
TURNS = [{"role": "user", "content": "<video>What happens?"}, {"role": "assistant", "content": "This."}]


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--sleep", type=float, default=1.0, help="seconds a sample")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="keep the runs in this new folder")
    args = parser.parse_args()
    framework, table = pick_framework(None), Table("reader", "step", "data wait", "share")
    with tempfile.TemporaryDirectory() as name:
        folder = (args.keep or Path(name)).absolute()
        model = make_model("qwen3vl", folder / "model", real_token_ids=framework == "swift")
        (folder / "sitecustomize.py").write_text(SLEEPER.format(args.sleep))
        videos = [folder / f"video_{number}.mp4" for number in range(args.rows)]
        for video in videos:
            video.symlink_to(sample("5min", args.footage).absolute())
        rows = write_rows(folder / "rows.jsonl", [{"messages": TURNS, "videos": [str(video)]} for video in videos])
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        variables = {
            "PYTHONPATH": paths,
            "FPS_MAX_FRAMES": "16",
            "VIDEO_MIN_TOKEN_NUM": "4",
            "VIDEO_MAX_TOKEN_NUM": "64",
        }
        cache = {"video_cache_dir": str(folder / "frames")}
        runs = {
            "stock": {"video_backend": "stock"},
            "exact, filling the cache": cache,
            "warm cache": cache,
            "fast": {"video_sampling": "fast"},
        }
        for number, (title, settings) in enumerate(runs.items()):
            config = tiny_config(framework, "qwen3vl", model, rows, folder / f"run_{number}")
            config.update({"video_maxlen": 16} if framework == "llamafactory" else {}, dataloader_num_workers=1)
            step = train(framework, config, settings, PLUGIN, variables)["mean_step"]
            table.add_row(
                title,
                f"{step['wall_s']:.2f} s",
                f"{step['data_wait_s']:.3f} s",
                f"{step['data_wait_s'] / step['wall_s']:.1%}",
            )
    table.title, table.caption = f"{framework}: 16 frames of 5 minutes", "Means, without the first step."
    Console().print(table)


if __name__ == "__main__":
    main()

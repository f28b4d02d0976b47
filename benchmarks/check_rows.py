"""Measure the time and memory of `trainfeed check`, by number of rows, in this environment's framework."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from trainfeed.demo.comparison import pick_framework
from trainfeed.demo.inputs import make_video, tiny_config, write_rows
from trainfeed.demo.models import make_model

TURNS = [{"role": "user", "content": "<video>What happens?"}, {"role": "assistant", "content": "This."}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    framework, counts = pick_framework(None), parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_model("qwen3vl", folder / "model", real_token_ids=framework == "swift")
        # More videos than the reader's cache of indexes holds.
        videos = [str(make_video(folder / f"{n}.mp4", 0.2, (64, 96), n)) for n in range(200)]
        caches = {"HF_HOME": name, "MODELSCOPE_CACHE": name, "HF_HUB_OFFLINE": "1", "VIDEO_MIN_TOKEN_NUM": "4"}
        for count in counts:
            rows = write_rows(
                folder / "rows.jsonl", [{"messages": TURNS, "videos": [videos[n % 200]]} for n in range(count)]
            )
            (config := folder / "config.yaml").write_text(
                yaml.safe_dump(tiny_config(framework, "qwen3vl", model, rows, folder))
            )
            started, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(
                [sys.executable, "-m", "trainfeed", "check", config], env={**os.environ, **caches}, **quiet
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, peak = time.perf_counter() - started, usage.ru_maxrss / 1024
            print(f"{count:,} rows: {seconds:.0f} s, largest process {peak:.0f} MB, exit {status}")


if __name__ == "__main__":
    main()

"""Time each framework from a video file to a collated Qwen3-VL batch, stock beside trainfeed, in one run.

The first two cases are repeated. It uses the environments that scripts/test builds, and needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table
from samples import OPTIONS, sample

HERE = Path(__file__).parent
NAMES = {"llamafactory": "LLaMA-Factory, 16 frames", "swift": "ms-swift defaults"}
# The framework, the video, the cores, and the modes to set beside stock. Stock is too slow for the 50-minute video.
CASES = [
    ("llamafactory", "5min", 1, ("stock", "exact", "fast", "warm cache")),
    ("swift", "30s", 1, ("stock", "exact", "fast", "warm cache")),
    ("llamafactory", "5min", 2, ("stock", "exact")),
    ("swift", "30s", 2, ("stock", "exact")),
    *(("llamafactory", f"{kind}-5min", 1, ("stock", "exact", "fast")) for kind in ("hevc", "vp9", "1080p")),
    ("llamafactory", "50min", 1, ("exact", "fast")),
]


def measure(framework, cases, args, folder):
    settings = {
        "stock": None,
        "exact": {},
        "fast": {"video_sampling": "fast"},
        "warm cache": {"video_cache_dir": folder},
    }
    repeated = (case for case in cases for _ in range(args.repeats if case in CASES[:2] else 1))
    keys = [(framework, video, cores, mode) for _, video, cores, modes in repeated for mode in modes]
    requests = [
        {"video": str(sample(video, args.footage)), "cores": cores, "settings": settings[mode]}
        for _, video, cores, mode in keys
    ]
    answers, python = Path(folder) / framework, HERE.parent / ".venvs" / framework / "bin" / "python"
    command = [python, HERE / "one_batch.py", framework, sample("2s", args.footage), json.dumps(requests), answers]
    done = subprocess.run(
        command, env={**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    found = {}
    for key, line in zip(keys, answers.read_text().splitlines(), strict=True):
        found.setdefault(key, []).append(json.loads(line))
    return {
        key: {
            "shape": runs[0]["shape"],
            **{name: statistics.median(run[name] for run in runs) for name in ("seconds", "memory")},
        }
        for key, runs in found.items()
    }


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11})
    figure, axes = plt.subplots(1, 2, figsize=(10, 2.5), layout="constrained")
    titles = "LLaMA-Factory: 16 frames of 5 minutes", "ms-swift defaults: a 30-second clip"
    for axis, title, (*case, modes) in zip(axes, titles, CASES, strict=False):
        times = [results[(*case, mode)]["seconds"] for mode in modes]
        names = [mode if mode == "stock" else f"trainfeed, {mode}" for mode in modes]
        bars = axis.barh(names, times, color=["#9aa5b3"] + ["#2f6fd0"] * 3)
        axis.bar_label(
            bars, [f"{time:.2f} s" + f"  ({times[0] / time:.1f}x)" * (time != times[0]) for time in times], padding=4
        )
        axis.set(title=title, xticks=[], xlim=(0, times[0] * 1.25))
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--quick", action="store_true", help="only the first two cases")
    parser.add_argument("--chart", type=Path, help="draw the first two cases into this SVG file")
    args = parser.parse_args()
    cases, results = CASES[: 2 if args.quick else None], {}
    with tempfile.TemporaryDirectory() as folder:
        for framework in NAMES:
            results.update(measure(framework, [case for case in cases if case[0] == framework], args, folder))

    table = Table("framework", "video", "cores", "mode", "seconds", "speed-up", "added peak MB")
    for (framework, video, cores, mode), result in results.items():
        stock = results.get((framework, video, cores, "stock"))
        if stock and stock["shape"] != result["shape"]:
            sys.exit(f"{mode} on {video} gives {result['shape']}, and stock {stock['shape']}")
        ratio = f"{stock['seconds'] / result['seconds']:.1f}x" if stock else "-"
        table.add_row(
            NAMES[framework],
            video,
            str(cores),
            mode,
            f"{result['seconds']:.3f}",
            ratio,
            f"{result['memory'] / 1e6:.0f}",
        )
    Console(width=120).print(table)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()

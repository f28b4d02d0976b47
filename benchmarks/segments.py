"""Time a 10-second segment of a 50-minute video against the same frames from its cut, in one run.

Each cut is a stream copy, so both hold the same packets. The videos are kept in benchmarks/videos/.
"""

import argparse
import statistics
import subprocess
import time

import numpy as np
from rich.console import Console
from rich.table import Table
from samples import OPTIONS, sample

import trainfeed
from trainfeed.video.open_video import forget_indexes

SECONDS, FRAMES = 10, 20  # both frameworks take 2 frames a second
STARTS = {"on a key frame": 1500, "between key frames": 2852}


def cut_of(video, start):
    path = video.with_stem(f"cut-{start}")
    if not path.exists():
        copy = ["-ss", str(start), "-i", video, "-t", str(SECONDS + 1), "-c", "copy"]
        subprocess.run(["ffmpeg", "-v", "error", *copy, path], check=True)
    return path


def compare(video, start, sampling, repeats):
    """Return the median seconds for the cut, for a video's first segment, and for each later one."""
    frames = np.linspace(0, SECONDS * 30 - 1, FRAMES).round().astype(int)
    segment = f"{video}#t={start},{start + SECONDS}"
    cases = [(cut_of(video, start), True), (segment, True), (segment, False)]
    seconds, expected = [[] for _ in cases], None
    for _ in range(repeats):
        for spent, (source, is_first) in zip(seconds, cases, strict=True):  # interleaved: a busy moment slows all
            if is_first:
                forget_indexes()
            started = time.perf_counter()
            pixels = trainfeed.read_video(source, frames, sampling=sampling, threads=1).data
            spent.append(time.perf_counter() - started)
            expected = pixels if expected is None else expected
            if not np.array_equal(pixels, expected):
                raise SystemExit(f"{source} gave other pixels than the cut.")
    return [statistics.median(spent) for spent in seconds]


def main():
    args = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS]).parse_args()
    video = sample("50min", args.footage)
    table = Table("the span starts", "sampling", "its cut", "first segment", "later segments")
    table.caption = f"{FRAMES} frames on one thread. The first segment also indexes the whole video."
    for where, start in STARTS.items():
        for sampling in ("exact", "fast"):
            cut, *segments = compare(video, start, sampling, args.repeats)
            table.add_row(where, sampling, f"{cut:.3f} s", *(f"{spent / cut:.2f}x" for spent in segments))
    Console(width=150).print(table)


if __name__ == "__main__":
    main()

"""Time trainfeed's reader against torchcodec and decord, in one run, at equal thread counts, on the same frames.

With no videos named, it makes three at 720p30 and keeps them in benchmarks/videos/.
"""

import argparse
import contextlib
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text
from samples import OPTIONS, sample

import trainfeed
from trainfeed.video import backends, open_video
from trainfeed.video.frame_plan import spread


def read_trainfeed(path, frames, threads, sampling):
    open_video.forget_indexes()  # the peers index the file on every read, so we do too
    return trainfeed.read_video(path, frames, sampling=sampling, threads=threads).data


def read_torchcodec(path, frames, threads, seek_mode):
    decoder = backends.require("torchcodec").VideoDecoder(
        path, dimension_order="NHWC", num_ffmpeg_threads=threads, seek_mode=seek_mode
    )
    return decoder.get_frames_at(frames).data.numpy()


def read_decord(path, frames, threads):
    return backends.require("decord").VideoReader(str(path), num_threads=threads).get_batch(frames).asnumpy()


PEERS = {
    "torchcodec": partial(read_torchcodec, seek_mode="exact"),
    "torchcodec, approximate": partial(read_torchcodec, seek_mode="approximate"),
    "decord": read_decord,
}


def default_cases(footage):
    long, medium, short = (sample(name, footage) for name in ("5min", "30s", "2s"))
    return [(long, 16, "exact"), (long, 128, "exact"), (medium, 60, "exact"), (short, 4, "exact"), (long, 16, "fast")]


def bytes_read():
    return psutil.Process().io_counters().read_chars


def compare(path, count, sampling, threads, repeats):
    """Return each reader's median seconds and its share of the file read, and why any peer is left out."""
    frames = spread(trainfeed.probe_video(path).num_frames, count).tolist()
    exact = read_trainfeed(path, frames, threads, "exact") if sampling == "fast" else None
    readers = {"trainfeed": partial(read_trainfeed, sampling=sampling), **PEERS}
    seconds, shares, faults, began = {}, {}, {}, time.perf_counter()
    for repeat in range(30):
        if repeat >= repeats and time.perf_counter() - began > 10:  # short reads are noisy, so they repeat more
            break
        for name in [name for name in readers if name not in faults]:  # interleaved, so that a busy moment slows all
            before, started = bytes_read(), time.perf_counter()
            try:
                pixels = readers[name](path, frames, threads)
            except Exception as error:
                if name == "trainfeed":
                    raise
                print(f"{name} on {str(path)!r}: {error}", file=sys.stderr)
                faults[name] = "failed"
                continue
            spent, shares[name] = time.perf_counter() - started, (bytes_read() - before) / path.stat().st_size
            exact = pixels if exact is None else exact
            if name == "trainfeed" or np.array_equal(exact, pixels):
                seconds.setdefault(name, []).append(spent)
            else:
                faults[name] = "other pixels"
    return {name: statistics.median(times) for name, times in seconds.items()}, shares, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--frames", nargs="+", type=int, default=[16, 128], help="per video that you name")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args()
    for backend in ("torchcodec", "decord"):  # so that no import is timed
        with contextlib.suppress(trainfeed.SettingsError):
            backends.require(backend)

    table = Table("video", "frames", "sampling", "threads", "trainfeed", *PEERS, "speed-up")
    table.caption = (
        "Median seconds (share of the file read). The speed-up is over the fastest peer with our exact pixels."
    )
    own = [(path, count, "exact") for path in args.videos for count in args.frames]
    for path, count, sampling in own or default_cases(args.footage):
        for threads in args.threads:
            try:
                seconds, shares, faults = compare(path, count, sampling, threads, args.repeats)
            except trainfeed.VideoError as error:
                sys.exit(str(error))
            peers = [seconds[name] for name in PEERS if name in seconds]
            cells = [faults.get(name) or f"{seconds[name]:.3f} ({shares[name]:.0%})" for name in ("trainfeed", *PEERS)]
            ratio = f"{min(peers) / seconds['trainfeed']:.2f}x" if peers else "-"
            table.add_row(Text(path.name), str(count), sampling, str(threads), *cells, ratio)
    Console(width=150).print(table)


if __name__ == "__main__":
    main()

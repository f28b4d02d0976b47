"""Time trainfeed's reader against torchcodec and decord, in one run, at equal thread counts, on the same frames.

With no videos named, it makes three at 720p30 and keeps them in benchmarks/videos/.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

import trainfeed
from trainfeed.demo.videos import make_video, repeat_video
from trainfeed.video import backends, video
from trainfeed.video.plan import spread


def read_trainfeed(path, frames, threads):
    video.forget_indexes()  # the peers index the file on every read, so we do too
    return trainfeed.read_video(path, frames, threads=threads).data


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


def default_cases():
    folder = Path(__file__).parent / "videos"
    long, medium, short = (folder / name for name in ("5min.mp4", "30s.mp4", "2s.mp4"))
    if not short.exists():
        print(f"Making videos in {folder}", file=sys.stderr)
        folder.mkdir(exist_ok=True)
        repeat_video(make_video(medium, 30, (720, 1280)), long, 10)
        make_video(folder / "partial.mp4", 2, (720, 1280)).rename(short)
    return [(long, 16), (long, 128), (medium, 60), (short, 4)]


def compare(path, count, threads, repeats):
    """Return each reader's median seconds, and why any peer is left out of the ratio."""
    frames = spread(trainfeed.probe_video(path).num_frames, count).tolist()
    started = time.perf_counter()
    ours = read_trainfeed(path, frames, threads)
    repeats = max(repeats, min(30, int(3 / (time.perf_counter() - started))))  # short reads are noisy
    readers, faults = {"trainfeed": read_trainfeed}, {}
    for name, read in PEERS.items():
        try:
            theirs = read(path, frames, threads)
        except Exception as error:
            print(f"{name} on {str(path)!r}: {error}", file=sys.stderr)
            faults[name] = "failed"
            continue
        if np.array_equal(ours, theirs):
            readers[name] = read
        else:
            faults[name] = "other pixels"
    seconds = {name: [] for name in readers}
    for _ in range(repeats):  # interleaved, so that a busy moment slows every reader
        for name, read in readers.items():
            started = time.perf_counter()
            read(path, frames, threads)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--frames", nargs="+", type=int, default=[16, 128], help="per video that you name")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    table = Table("video", "frames", "threads", "trainfeed", *PEERS, "speed-up")
    table.caption = "Median seconds. The speed-up is over the fastest peer whose pixels equal ours bit for bit."
    for path, count in [(path, count) for path in args.videos for count in args.frames] or default_cases():
        for threads in args.threads:
            try:
                seconds, faults = compare(path, count, threads, args.repeats)
            except trainfeed.VideoError as error:
                sys.exit(str(error))
            peers = [seconds[name] for name in PEERS if name in seconds]
            cells = [faults.get(name) or f"{seconds[name]:.3f}" for name in ("trainfeed", *PEERS)]
            ratio = f"{min(peers) / seconds['trainfeed']:.2f}x" if peers else "-"
            table.add_row(Text(path.name), str(count), str(threads), *cells, ratio)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()

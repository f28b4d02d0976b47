"""Time trainfeed's reader against its peers and the limit, in one run, at equal thread counts, on the same frames.

The peers are torchcodec, decord and, given its folder, decord2. The limit is that of bare_decode.py, on one thread.
With no videos named, it makes three at 720p30 and keeps them in benchmarks/videos/.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from bare_decode import time_bare_decode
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


def import_decord2(folder):
    sys.path.insert(0, str(folder))
    backends.require("decord")


def default_cases(footage):
    long, medium, short = (sample(name, footage) for name in ("5min", "30s", "2s"))
    return [(long, 16, "exact"), (long, 128, "exact"), (medium, 60, "exact"), (short, 4, "exact"), (long, 16, "fast")]


def bytes_read():
    return psutil.Process().io_counters().read_chars


def timed(read, clock, path, frames, threads):
    """Return a read's seconds, its share of the file, and the shape and checksum of its pixels."""
    before, started = bytes_read(), clock()
    pixels = read(path, frames, threads)
    seconds, share = clock() - started, (bytes_read() - before) / path.stat().st_size
    return seconds, share, (pixels.shape, zlib.crc32(np.ascontiguousarray(pixels)))


def compare(path, count, sampling, threads, repeats, peers, clock):
    """Return each reader's median seconds and its share of the file read, and why any is left out."""
    frames = spread(trainfeed.probe_video(path).num_frames, count).tolist()
    exact = None
    if sampling == "fast":
        *_, exact = timed(partial(read_trainfeed, sampling="exact"), clock, path, frames, threads)
    readers = {"trainfeed": partial(timed, partial(read_trainfeed, sampling=sampling), clock)}
    if threads == 1 and sampling == "exact":
        readers["limit"] = lambda *_: (time_bare_decode(path, frames, clock), None, exact)
    readers.update(peers)
    seconds, shares, faults, began = {}, {}, {}, time.perf_counter()
    for repeat in range(30):
        if repeat >= repeats and time.perf_counter() - began > 10:  # short reads are noisy, so they repeat more
            break
        for name in [name for name in readers if name not in faults]:  # interleaved, so that a busy moment slows all
            try:
                spent, shares[name], pixels = readers[name](path, frames, threads)
            except Exception as error:
                if name == "trainfeed":
                    raise
                print(f"{name} on {str(path)!r}: {error}", file=sys.stderr)
                faults[name] = "failed"
                continue
            exact = exact or pixels
            if name == "trainfeed" or pixels == exact:
                seconds.setdefault(name, []).append(spent)
            else:
                faults[name] = "other pixels"
    return {name: statistics.median(times) for name, times in seconds.items()}, shares, faults


def print_table(args, peers, clock):
    table = Table("video", "frames", "sampling", "threads", "trainfeed", *peers, "speed-up", "limit", "over the limit")
    table.caption = (
        "Median seconds (share of the file read). The speed-up is over the fastest peer with our exact pixels."
    )
    own = [(path, count, "exact") for path in args.videos for count in args.frames]
    for path, count, sampling in own or default_cases(args.footage):
        for threads in args.threads:
            try:
                seconds, shares, faults = compare(path, count, sampling, threads, args.repeats, peers, clock)
            except trainfeed.VideoError as error:
                sys.exit(str(error))
            ours, limit = seconds["trainfeed"], seconds.get("limit")
            others = [seconds[name] for name in peers if name in seconds]
            cells = [faults.get(name) or f"{seconds[name]:.3f} ({shares[name]:.0%})" for name in ("trainfeed", *peers)]
            cells.append(f"{min(others) / ours:.2f}x" if others else "-")
            cells += [f"{limit:.3f}", f"{ours / limit:.2f}x"] if limit else ["-", "-"]
            table.add_row(Text(path.name), str(count), sampling, str(threads), *cells)
    Console(width=190).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument("--frames", nargs="+", type=int, default=[16, 128], help="per video that you name")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--decord2", type=Path, metavar="FOLDER", help="of `pip install --no-deps --target FOLDER`")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, on a busy machine")
    args = parser.parse_args()
    if args.decord2 and not any(args.decord2.glob("decord2-*.dist-info")):  # or decord would be timed in its place
        parser.error(f"decord2 is not in that folder. Run: pip install --no-deps --target {args.decord2} decord2")
    for backend in ("torchcodec", "decord"):  # so that no import is timed
        with contextlib.suppress(trainfeed.SettingsError):
            backends.require(backend)

    clock = time.process_time if args.cpu_time else time.perf_counter
    peers = {name: partial(timed, read, clock) for name, read in PEERS.items()}
    # decord2 also imports as `decord`, so it needs a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_decord2, (args.decord2,)) as pool:
        if args.decord2:
            peers["decord2"] = lambda *read: pool.submit(timed, read_decord, clock, *read).result()
        print_table(args, peers, clock)


if __name__ == "__main__":
    main()

"""Time reads from archives against the same videos as plain files, and a second start with 200,000 members.

It needs 3 GB in --folder, where it keeps the archives and their indexes for the next time.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table
from samples import FOLDER, OPTIONS, sample

from trainfeed import Settings
from trainfeed.reading.session import ReadingSession
from trainfeed.video import open_video
from trainfeed.video.frame_plan import spread

CASES = [("2s", 4, "exact"), ("30s", 16, "exact"), ("5min", 16, "exact"), ("5min", 16, "fast")]
PLACES = ("start", "middle", "end")
BIG_BYTES = 2 * 10**9
ARCHIVES, MEMBERS_EACH = 200, 1000


def made(path, make):
    """Return `path`, after calling `make` to create it if it does not exist yet."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def write(path, members):
    """Write an archive of `members`, which are pairs of a name and bytes."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if "stored" in path.name else zipfile.ZIP_DEFLATED) as file:
            for name, data in members:
                file.writestr(name, data)
        return
    options = {"mode": "w:gz", "compresslevel": 6} if path.suffix == ".gz" else {"mode": "w"}
    with tarfile.open(path, **options) as file:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            file.addfile(member, io.BytesIO(data))


def big_members(videos):
    """Yield each video at the start, in the middle and at the end, with copies of one video between."""
    copies = (BIG_BYTES - len(PLACES) * sum(map(len, videos.values()))) // len(videos["30s"]) // 2 + 1
    for place in PLACES:
        yield from ((f"{place}/{name}.mp4", data) for name, data in videos.items())
        if place != PLACES[-1]:
            yield from ((f"after-{place}/{number}.mp4", videos["30s"]) for number in range(copies))


def many_name(archive, member):
    return f"liwei_youtube_videos/videos/youtube_video_2024/ytb_{archive:03d}_{member:07d}.mp4"


def make_many(folder, video):
    """Write many archives. Only each one's first member is a video: the index's size does not depend on content."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number in range(ARCHIVES):
        members = [(many_name(number, at), b"x" if at else video) for at in range(MEMBERS_EACH)]
        write(folder / f"{number}{('-stored.zip', '.tar.gz')[number % 2]}", members)


def open_session(archives):
    return ReadingSession(Settings.load({"video_archives": archives}, {}))


def read(session, name, count, sampling="exact"):
    open_video.forget_indexes()
    with session.reader.open(name) as video:
        return video.frames(video.choose(spread(len(video.index), count), sampling))


def compare(session, sources, count, sampling, repeats):
    """Return the first source's seconds, and the others' ratios to it. They take turns, and each one's best counts."""
    expected = read(session, sources[0], count, sampling)
    seconds, began = [], time.perf_counter()
    while len(seconds) < repeats or (len(seconds) < 50 and time.perf_counter() - began < 10):
        seconds.append([])
        for source in sources:
            started = time.perf_counter()
            pixels = read(session, source, count, sampling)
            seconds[-1].append(time.perf_counter() - started)
            assert np.array_equal(pixels, expected), source
    best = np.min(seconds, axis=0)
    return best[0], best[1:] / best[0]


def time_reads(args):
    paths = {name: sample(name, args.footage) for name, *_ in CASES}
    videos = {name: path.read_bytes() for name, path in paths.items()}
    folder = args.folder / paths["2s"].parent.name
    kinds = {"stored": "stored.zip", "deflated": "deflated.zip", "tar": "plain.tar"}
    archives = [made(folder / "big.tar.gz", lambda path: write(path, big_members(videos)))]
    for kind, name in kinds.items():
        members = [(f"{kind}/{video}.mp4", data) for video, data in videos.items()]
        archives.append(made(folder / name, lambda path, members=members: write(path, members)))
    session = open_session(archives)
    table = Table(
        "video", "frames", "plain, s", "zip, stored", "zip, deflated", "tar", *(f"tar.gz, {p}" for p in PLACES)
    )
    table.caption = f"Time against the plain file. The tar.gz has {archives[0].stat().st_size / 1e9:.2f} GB."
    for name, count, sampling in CASES:
        sources = [str(paths[name]), *(f"{place}/{name}.mp4" for place in (*kinds, *PLACES))]
        plain, ratios = compare(session, sources, count, sampling, args.repeats)
        size = f"{name}, {len(videos[name]) / 1e6:.1f} MB"
        table.add_row(size, f"{count}, {sampling}", f"{plain:.3f}", *(f"{ratio:.2f}x" for ratio in ratios))
    Console(width=150).print(table)


def start_and_work(source):
    """Start a session, then find members and read a video from every archive, as a worker does in its process."""
    many = os.path.isdir(source)
    started = time.perf_counter()
    session = open_session(f"{source}/*" if many else None)
    start_s = time.perf_counter() - started
    for number in range(ARCHIVES):
        for at in range(0, MEMBERS_EACH, 50) if many else ():
            session.reader.locate(many_name(number, at)).identity()
        read(session, many_name(number, 0) if many else source, 1)
    print(json.dumps({"seconds": start_s, "megabytes": psutil.Process().memory_info().rss / 1e6}))


def time_starts(args):
    video = sample("2s", args.footage)
    folder = made(args.folder / f"many-{video.parent.name}", lambda path: make_many(path, video.read_bytes()))
    open_session(f"{folder}/*")

    def measured(source):
        return json.loads(subprocess.check_output([sys.executable, __file__, "--worker", source]))

    plain, many = measured(video), measured(folder)
    print(
        f"{ARCHIVES * MEMBERS_EACH:,} members in {ARCHIVES} archives: a second start takes {many['seconds']:.2f} s, "
        f"and a worker {many['megabytes'] - plain['megabytes']:.0f} MB more than on a plain file."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--folder", type=Path, default=FOLDER / "archives")
    parser.add_argument("--only", choices=["reads", "starts"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        start_and_work(args.worker)
        return
    os.environ["XDG_CACHE_HOME"] = str(args.folder.absolute() / "indexes")
    if args.only != "starts":
        time_reads(args)
    if args.only != "reads":
        time_starts(args)


if __name__ == "__main__":
    main()

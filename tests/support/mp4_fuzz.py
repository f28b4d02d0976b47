"""Mutate valid MP4s, and compare the reader with its table reader on and off.

Usage: mp4_fuzz.py FOLDER FIRST COUNT
Mutates the .mp4 files in FOLDER, and prints one JSON line for each case. A case is decided by its number alone.
The process may add 1 GiB to its memory, and is killed if a case takes over 5 seconds of CPU time.
"""

import hashlib
import json
import logging
import random
import re
import resource
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil

from trainfeed import VideoError, probe_video, read_video
from trainfeed.video.formats import mp4
from trainfeed.video.sources.source import Source
from trainfeed.video.track import Track

TABLES = re.compile(b"stts|ctts|stss|stsz|stsc|stco|co64|elst|mdhd|mvhd|tkhd")
EDGES = [0, 1, 2, 1 << 16, 1 << 24, 1 << 26, (1 << 31) - 1, 1 << 31, (1 << 32) - 2, (1 << 32) - 1]


def pick_word(data, rng):
    """Where to strike: mostly in a table, and there often at its counts."""
    moov = data.index(b"moov") - 4
    moov_end = moov + int.from_bytes(data[moov : moov + 4], "big")
    aim = rng.random()
    if aim < 0.1:
        return rng.randrange(len(data) - 4)
    if aim < 0.3:
        return rng.randrange(moov, moov_end - 4)
    box = rng.choice([found.start() - 4 for found in TABLES.finditer(data, moov, moov_end)])
    words = int.from_bytes(data[box : box + 4], "big") // 4
    return box + 4 * rng.randrange(min(words, 7) if rng.random() < 0.4 else words)


def mutate(original, rng):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = pick_word(original, rng)
        old = int.from_bytes(data[at : at + 4], "big")
        flipped = old ^ 1 << rng.randrange(32)
        new = rng.choice([flipped, flipped, old + rng.randint(-10, 10), -old, rng.choice(EDGES)])
        data[at : at + 4] = (new % (1 << 32)).to_bytes(4, "big")
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.03 else data)


def answer(data, tables):
    """What probing and then reading every frame give. A refusal is its fault's name."""
    mp4.MIN_FILE_BYTES = 0 if tables else len(data) + 1
    probed = None
    try:
        info = probe_video(data)
        probed = [info.num_frames, info.height, info.width, info.duration, info.fps, digest(info.timestamps)]
        clip = read_video(data, threads=1)
        return probed, [len(clip.indices), digest(clip.data), clip.timestamps[-1]]
    except VideoError as error:
        return probed or error.fault, error.fault


def digest(array):
    return hashlib.sha1(array.tobytes()).hexdigest()[:12]


def tables_serve(data):
    mp4.MIN_FILE_BYTES = 0
    with closing(Track(Source(data, None), "best")) as track:
        return mp4.read_tables(track) is not None


def frames_damaged(original, data):
    start = original.index(b"mdat") + 4
    end = start - 8 + int.from_bytes(original[start - 8 : start - 4], "big")
    return data[start:end] != original[start:end]


def case(originals, number):
    return mutate(originals[number % len(originals)], random.Random(number))


def main(folder, first, count):
    logging.getLogger("trainfeed").setLevel(logging.ERROR)
    originals = [path.read_bytes() for path in sorted(folder.glob("*.mp4"))]
    assert all(map(tables_serve, originals))
    limit = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for number in range(first, first + count):
        data = case(originals, number)
        damaged = frames_damaged(originals[number % len(originals)], data)
        signal.setitimer(signal.ITIMER_PROF, 5)
        started = time.process_time()
        ours = answer(data, tables=True)
        served = isinstance(ours[0], list) and tables_serve(data)
        oracle = answer(data, tables=False)
        cost = {
            "seconds": time.process_time() - started,
            "peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        }
        result = {"case": number, "ours": ours, "oracle": oracle, "served": served, "frames_damaged": damaged}
        print(json.dumps({**result, **cost}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

"""Measure how much of a 5-minute video 16 frames fetch from S3. It uses the tests' server: run scripts/test first."""

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from samples import OPTIONS, sample

from trainfeed import read_video
from trainfeed.video.open_video import forget_indexes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import s3
from support.fence import Fence

options = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS]).parse_args()
path = sample("5min", options.footage)
size = path.stat().st_size
sys.path.append(str(s3.SIDE))

with closing(s3.S3()) as server:
    os.environ.update(server.variables)
    Fence(pytest.MonkeyPatch(), *server.ports)
    url = server.put("5min.mp4", path.read_bytes())
    print(f"The file has {size / 1e6:.1f} MB. Each read makes its index anew.\n")
    print("| Sampling | Threads | Fetched | Requests |\n|---|---|---|---|")
    for sampling in ("exact", "fast"):
        for threads in (1, 4):
            request = {"num_frames": 16, "size": (360, 640), "sampling": sampling, "threads": threads}
            forget_indexes()
            server.reset()
            clip = read_video(url, **request)
            np.testing.assert_array_equal(clip.data, read_video(path, **request).data)
            print(f"| {sampling} | {threads} | {server.sent_bytes / size:.1%} | {server.requests} |")

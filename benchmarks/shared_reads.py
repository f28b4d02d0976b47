"""Time one step's rows through two loader workers on two cores: each on its own, and sharing reads and idle cores.

Each row is 16 frames, resized to 256 x 448. The time includes starting the workers. Needs Linux and two cores.
"""

import argparse
import os
import statistics
import tempfile
import time
import zlib
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.table import Table
from samples import OPTIONS, sample
from torch.utils.data import DataLoader

from trainfeed import Settings
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime.heartbeat import Heartbeat
from trainfeed.video.frame_plan import spread

FRAMES, SIZE, WORKERS = 16, (256, 448), 2
# Each row's video. Rows with the same name and number have the same file.
STEPS = {
    "one of 5 min, three of 2 s": [("5min", 0), ("2s", 0), ("2s", 1), ("2s", 2)],
    "two of 5 min, so no core is idle": [("5min", 0), ("5min", 1)],
    "six about one video of 30 s": [("30s", 0)] * 6,
}


def run(videos, together):
    """Return the seconds that the step takes, and a checksum of each row's pixels."""
    with ReadingSession(Settings()) as session:
        if not together:  # workers know of each other only through its folder
            session.heartbeat.remove()
            session.heartbeat = Heartbeat()

        def read(video):
            with session.sharing_reads() if together else nullcontext(), session.reader.open(video) as opened:
                return zlib.crc32(opened.frames(spread(len(opened.index), FRAMES), SIZE))

        started = time.perf_counter()
        checksums = list(DataLoader(videos, batch_size=None, num_workers=WORKERS, collate_fn=read))
        return time.perf_counter() - started, checksums


def main():
    args = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS]).parse_args()
    table = Table("a step's rows", "each on its own", "together", "speed-up")
    with tempfile.TemporaryDirectory() as folder:
        links = {row: Path(folder, "{}-{}.mp4".format(*row)) for rows in STEPS.values() for row in rows}
        for (name, _), link in links.items():
            link.symlink_to(sample(name, args.footage).absolute())
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
        for title, rows in STEPS.items():
            videos = [str(links[row]) for row in rows]
            runs = [run(videos, together) for _ in range(args.repeats) for together in (False, True)]
            if any(checksums != runs[0][1] for _, checksums in runs):
                raise SystemExit(f"The pixels differ, with {title}.")
            alone, together = (statistics.median(seconds for seconds, _ in runs[first::2]) for first in (0, 1))
            table.add_row(title, f"{alone:.2f} s", f"{together:.2f} s", f"{alone / together:.2f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()

"""Keeps a dataset map's workers within their share of the machine, and explains it when one is killed."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from trainfeed import machine, patching, scratch
from trainfeed.errors import DataError
from trainfeed.schedule.provenance import Origins

_VARIABLE = "_TRAINFEED_MAP_WORKERS"
_BEAT_S = 0.05
_settled_in = 0
_last_beat = 0.0


def settle() -> None:
    """Each library sizes its thread pool to all cores, in every worker."""
    global _settled_in
    if _VARIABLE not in os.environ or not scratch.is_worker() or _settled_in == os.getpid():
        return
    _settled_in = os.getpid()
    machine.set_map_workers(int(os.environ[_VARIABLE]))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # One, not this worker's share: OpenMP's pool does not survive the fork.
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads"), ("pyarrow", "set_cpu_count")):
        if module in sys.modules:
            getattr(sys.modules[module], setter)(1)


def holding(ids: list[Any], row_id: int | None) -> None:
    global _last_beat
    if _settled_in == os.getpid() and (row_id == ids[0] or time.monotonic() - _last_beat > _BEAT_S):
        _last_beat = time.monotonic()
        scratch.begin(rows=[ids[0], ids[-1]], count=len(ids), row=row_id, memory=psutil.Process().memory_info().rss)


@contextmanager
def watched(count: int | None, names: Origins, setting: str) -> Iterator[None]:
    """Around a map of `count` workers. `setting` is the framework's name for that number."""
    started: list[Any] = []

    def start(original: Callable[..., Any], process: Any, /) -> None:
        started.append(process)
        original(process)

    scratch.clear_activities()
    processes = patching.module("multiprocess.process").BaseProcess  # the library that `datasets` maps with
    try:
        with patching.replaced(os.environ, _VARIABLE, str(count or 1)), patching.wrapped(processes, "start", start):
            yield
    except RuntimeError as error:
        if "abruptly died" not in str(error):
            raise
        # Once one has died, the pool ends the others.
        killed = {process.pid for process in started if process.exitcode not in (None, 0, -signal.SIGTERM)}
        held = [_describe(last, names) for last in scratch.activities() if last["pid"] in killed and last.get("rows")]
        raise DataError(
            f"A worker of the dataset map was killed, most likely for memory. {' '.join(held)} "
            f"{machine.free_memory() / 2**30:.1f} GiB are free now, for {count} workers. Lower {setting}, "
            "or look at that row's media."
        ) from error


def _describe(activity: dict[str, Any], names: Origins) -> str:
    first, last = map(names.name, activity["rows"])
    video = f", video {activity['video']!r}" if activity.get("video") else ""
    return (
        f"It held {activity['count']:,} rows, from {first} to {last}, and was last seen at "
        f"{names.name(activity['row'])}{video}, using {activity['memory'] / 2**30:.1f} GiB."
    )

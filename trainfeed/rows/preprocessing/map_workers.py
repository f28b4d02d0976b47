"""Keeps a dataset map's workers within their share of the machine, and explains it when one is killed."""

import functools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from trainfeed.errors import DataError
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import machine, packages, patching
from trainfeed.runtime.heartbeat import Activity
from trainfeed.runtime.patching import Original
from trainfeed.runtime.session import Session

_THREAD_SETTERS = {"torch": "set_num_threads", "cv2": "setNumThreads", "pyarrow": "set_cpu_count"}


def _run_as_worker(session: Session, count: int, process: BaseProcess) -> None:
    """Run a worker with one thread. Otherwise each library sizes its thread pool to all cores, in every worker."""
    session.map_workers = count
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for module, setter in _THREAD_SETTERS.items():
        if module in sys.modules:
            getattr(sys.modules[module], setter)(1)  # not this worker's share: OpenMP's pool does not survive the fork
    type(process).run(process)


@contextmanager
def watched(session: Session, count: int | None, catalog: RowCatalog, setting: str) -> Iterator[None]:
    """Watch a map of `count` workers, and explain a killed one. `setting` is the framework's name for `count`."""
    started: list[BaseProcess] = []

    def start(original: Original, process: BaseProcess, /) -> None:
        # The session goes with the process, and not with the map's function, whose pickle is the cache key.
        vars(process)["run"] = functools.partial(_run_as_worker, session, count or 1, process)
        started.append(process)
        original(process)

    session.heartbeat.forget_the_dead()
    processes = packages.module("multiprocess.process").BaseProcess  # the library that `datasets` maps with
    try:
        with patching.wrapped(processes, "start", start):
            yield
    except RuntimeError as error:
        if "abruptly died" not in str(error):
            raise
        # Once one has died, the pool ends the others.
        killed = {process.pid for process in started if process.exitcode not in (None, 0, -signal.SIGTERM)}
        last_activities = [last for last in session.heartbeat.activities() if last.pid in killed and last.row_count]
        held = " ".join(_describe(last, catalog) for last in last_activities)
        raise DataError(
            f"A worker of the dataset map was killed, most likely for memory. {held} "
            f"{machine.free_memory() / 2**30:.1f} GiB are free now, for {count} workers. Lower {setting}, "
            "or look at that row's media."
        ) from error


def _describe(last: Activity, catalog: RowCatalog) -> str:
    video = f", video {last.video!r}" if last.video else ""
    return (
        f"It held {last.row_count:,} rows, from {catalog.name(last.first_row)} to {catalog.name(last.last_row)}, "
        f"and was last seen at {catalog.name(last.row)}{video}, using {last.memory / 2**30:.1f} GiB."
    )

"""Measures how much of this run's cores goes to processes outside it. It needs Linux."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainfeed.runtime import machine

_TIMES_ITS_COST = 100  # finding the run's processes reads all of /proc, so a large node gets fewer readings


@dataclass
class _Counters:
    """The CPU counters at one moment. Times are in seconds."""

    now: float
    idle: list[float]  # of each core of the node
    quota: Counter[str]  # the container's cpu.stat
    own: float = 0.0  # that the run's processes have used
    queued: dict[int, float] = field(default_factory=dict)  # that each of them has waited for a core, by pid


def _quota_counters() -> Counter[str]:
    files = (machine.CGROUP_ROOT / name for name in ("cpu.stat", "cpu/cpu.stat"))  # cgroup v2 and v1
    lines = (line.split() for file in files if file.is_file() for line in file.read_text().splitlines())
    return Counter({name: int(value) for name, value in lines})


class OtherJobs:
    """Samples the share of the cores that other jobs use, and how long loader workers wait for a core."""

    def __init__(self, local_ranks: int, cores_per_rank: int) -> None:
        self._local_ranks = local_ranks
        self._cores = local_ranks * cores_per_rank  # under a container's quota, fewer than it may run on
        self._before: _Counters | None = None
        self._due = 0.0

    def read(self) -> dict[str, float]:
        """Return the percentages for the time since the last reading, or nothing if none is due."""
        if time.monotonic() < self._due:
            return {}
        started, loop = time.thread_time(), psutil.Process()
        # The launcher is the parent of the node's ranks. A single rank's parent may be a shell that has other jobs.
        root = (loop.parent() if self._local_ranks > 1 else None) or loop
        idle = [core.idle + core.iowait for core in psutil.cpu_times(percpu=True)]
        after, allowed = _Counters(time.monotonic(), idle, _quota_counters()), set[int]()
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):  # it may have ended
                after.own += sum(process.cpu_times()[:4])  # with its ended children, such as last epoch's workers
                if process.pid == loop.pid or process.ppid() == root.pid:
                    allowed.update(process.cpu_affinity())
                if process.ppid() == loop.pid:
                    after.queued[process.pid] = int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9
        before, self._before = self._before, after
        self._due = after.now + _TIMES_ITS_COST * (time.thread_time() - started)
        if before is None:
            return {}
        elapsed, own = after.now - before.now, after.own - before.own
        capacity = min(self._cores, len(allowed)) * elapsed
        unused, quota = max(capacity - own, 0), after.quota - before.quota
        # What the run did not use was held by others, as far as no core was idle or the container's quota was spent.
        on_the_node = unused - sum(after.idle[core] - before.idle[core] for core in allowed)
        in_the_container = unused * quota["nr_throttled"] / max(quota["nr_periods"], 1)
        queued = max((total - before.queued.get(pid, 0) for pid, total in after.queued.items()), default=0)
        return {
            "cpu_other_jobs": 100 * min(max(on_the_node, in_the_container) / capacity, 1),
            "worker_core_wait": 100 * min(queued / elapsed, 1),
        }

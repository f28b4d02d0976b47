"""Measures the cores, memory and shared memory that this process can use, within any container limits."""

import math
import os
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from trainfeed.runtime.distributed import World, own_cores

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_MAX_LOADER_WORKERS, MAX_DECODER_THREADS = 16, 8
_ranks_on_own_cores: list[int] = []  # from each open session whose ranks have joined


def share_cores(ranks: int) -> Callable[[], None]:
    """Record how many ranks may run on this process's cores. Return a function that restores the earlier number."""
    _ranks_on_own_cores.append(ranks)
    return lambda: _ranks_on_own_cores.remove(ranks)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in cgroup v1 and v2. Any may set a limit."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield CGROUP_ROOT / (controller if controllers else "") / folder


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []


def cores() -> int:
    """Return how many cores this process can use, given its CPU affinity and its container's quota."""
    return max(min(len(own_cores()), _quota_cores()), 1)


def _quota_cores() -> int:
    """Return the container's CPU quota, in cores."""
    count = sys.maxsize
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def free_memory() -> int:
    """Return the bytes of memory that are available, within any container limit."""
    free = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max", folder / "memory.current") or _words(
            folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes"
        )
        if words and words[0].isdigit():
            free = min(free, int(words[0]) - int(words[1]) + _page_cache(folder))
    return max(free, 0)


def _page_cache(folder: Path) -> int:
    """Return the page cache, which counts as used but can be reclaimed. In v1, only `total_` includes child groups."""
    stat = _words(folder / "memory.stat")
    counters = dict(zip(stat[::2], stat[1::2], strict=False))
    prefix = "total_" if "total_inactive_file" in counters else ""
    return sum(int(counters.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))


def free_shared_memory() -> int:
    """Return the free bytes of /dev/shm, where the locks of a loader's queues are kept."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else free_memory()


def free_files() -> int:
    """Return how many more files this process may open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - int(psutil.Process().num_fds())


def cores_per_rank(local_ranks: int) -> int:
    """Return how many cores this rank can use. Ranks may be bound to their own, but share a container's quota."""
    sharing = min([*_ranks_on_own_cores[-1:], local_ranks])
    return max(min(len(own_cores()) // sharing, _quota_cores() // local_ranks), 1)


def most_loader_workers(rank_cores: int) -> int:
    """Return the most loader workers that a rank should have. One core is left for the training loop."""
    return min(max(rank_cores - 1, 1), _MAX_LOADER_WORKERS)


def decoder_threads(local_ranks: int, workers: int) -> int:
    """Return the decoder threads for one reading process, if each of the machine's ranks has `workers` of them."""
    return max(1, min(cores_per_rank(local_ranks) // max(workers, 1), MAX_DECODER_THREADS))


def own_decoder_threads() -> int:
    """Return the decoder threads for this process when it reads outside a session."""
    return decoder_threads(World.of_launcher().local_size, loader_workers())


def loader_workers() -> int:
    """Return the number of workers of the loader that this process is a worker of, or 0 if it is not one."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return int(worker.num_workers) if worker else 0

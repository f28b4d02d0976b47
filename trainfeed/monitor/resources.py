"""Samples the first node's GPUs, CPU, memory, disks and other jobs, in a thread. A failed source leaves a gap."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from types import ModuleType

import psutil
import torch

from trainfeed.runtime import machine
from trainfeed.runtime.json_files import JsonLinesLog

Reading = dict[str, float]
_GIB = 2**30
_QUICK_SAMPLES, _QUICK_S, _STEADY_S = 60, 1.0, 5.0  # so that a short run has a chart too
_TIMES_ITS_COST = 100  # finding the run's processes reads all of /proc, so a large node gets fewer readings


def _cpu() -> Reading:
    shares = psutil.cpu_times_percent()
    iowait = {"iowait": shares.iowait} if hasattr(shares, "iowait") else {}  # only Linux has it
    return {"cpu_idle": shares.idle, **iowait}


def _memory() -> Reading:
    return {"memory_free_gib": machine.free_memory() / _GIB}


def _core_wait_s(process: int | str) -> float:
    """Return how long a process's main thread has been ready to run, but had no core. It needs Linux."""
    return int(Path(f"/proc/{process}/schedstat").read_text().split()[1]) / 1e9


class Gpus:
    """Reads the GPUs of this node's ranks. They are found by UUID, since NVML ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, nvml: ModuleType, uuids: list[str]) -> None:
        nvml.nvmlInit()
        self._nvml = nvml
        self._handles = [nvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]

    def use(self) -> Reading:
        """Return the mean GPU utilization, in per cent."""
        return {"gpu_use": fmean(self._nvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in self._handles)}

    def memory(self) -> Reading:
        """Return the used and total memory of the fullest GPU."""
        fullest = max(map(self._nvml.nvmlDeviceGetMemoryInfo, self._handles), key=lambda info: info.used / info.total)
        return {"gpu_memory_gib": fullest.used / _GIB, "gpu_total_gib": fullest.total / _GIB}

    def power(self) -> Reading:
        """Return the mean power, in watts. NVML gives milliwatts."""
        return {"gpu_power_w": fmean(map(self._nvml.nvmlDeviceGetPowerUsage, self._handles)) / 1000}


def gpu_sources(device: torch.device, local_ranks: int) -> list[Callable[[], Reading]]:
    """Return the functions that read this node's GPUs, or none if CUDA or NVML cannot be used."""
    with contextlib.suppress(Exception):
        if device.type == "cuda":
            import pynvml

            own = range(min(local_ranks, torch.cuda.device_count())) if local_ranks > 1 else [device]
            gpus = Gpus(pynvml, [f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in own])
            return [gpus.use, gpus.memory, gpus.power]
    return []


@dataclass
class _CpuCounters:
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
    """Samples, on Linux, the share of the cores that other jobs use, and how long loader workers wait for a core."""

    def __init__(self, local_ranks: int, cores_per_rank: int) -> None:
        self._local_ranks = local_ranks
        self._cores = local_ranks * cores_per_rank  # under a container's quota, fewer than it may run on
        self._before: _CpuCounters | None = None
        self._due = 0.0

    def read(self) -> Reading:
        """Return the percentages for the time since the last reading, or nothing if none is due."""
        if time.monotonic() < self._due:
            return {}
        started, loop = time.thread_time(), psutil.Process()
        # The launcher is the parent of the node's ranks. A single rank's parent may be a shell that has other jobs.
        root = (loop.parent() if self._local_ranks > 1 else None) or loop
        idle = [core.idle + core.iowait for core in psutil.cpu_times(percpu=True)]
        after, allowed = _CpuCounters(time.monotonic(), idle, _quota_counters()), set[int]()
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):  # it may have ended
                after.own += sum(process.cpu_times()[:4])  # with its ended children, such as last epoch's workers
                if process.pid == loop.pid or process.ppid() == root.pid:
                    allowed.update(process.cpu_affinity())
                if process.ppid() == loop.pid:
                    after.queued[process.pid] = _core_wait_s(process.pid)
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


class ResourceSampler:
    """Appends a reading of every source to resources.jsonl at intervals, from a background thread."""

    def __init__(self, log: JsonLinesLog, step: Callable[[], int], more: list[Callable[[], Reading]]) -> None:
        self._log = log
        self._step = step
        self._counters: dict[str, tuple[float, float]] = {}  # the time and the value of each one's last reading
        self._sources = [_cpu, self._core_wait, _memory, self._swap, self._disk, *more]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trainfeed-resources", daemon=True)

    def _rate(self, name: str, total: float) -> Reading:
        """Return a counter's growth per second. Its first reading has nothing to compare with, and returns nothing."""
        now, last = time.monotonic(), self._counters.get(name)
        self._counters[name] = (now, total)
        if last is None:
            return {}
        read_at, before = last
        return {name: (total - before) / (now - read_at)}

    def _core_wait(self) -> Reading:
        """Return the percentage of time in which the training loop was ready to run, but had no core."""
        return self._rate("core_wait", 100 * _core_wait_s("self"))

    def _swap(self) -> Reading:
        swap = psutil.swap_memory()
        swapped_in = self._rate("swap_mb_s", swap.sin / 1e6)
        return {"swap_gib": swap.used / _GIB, "swap_total_gib": swap.total / _GIB, **swapped_in}

    def _disk(self) -> Reading:
        counters = psutil.disk_io_counters()
        return self._rate("disk_read_mb_s", counters.read_bytes / 1e6) if counters else {}

    def read(self) -> Reading:
        """Return one reading of every source that works."""
        reading: Reading = {}
        for source in self._sources:
            with contextlib.suppress(Exception):
                reading.update(source())
        return {name: round(value, 2) for name, value in reading.items()}

    def _run(self) -> None:
        self.read()  # rates and CPU shares are differences
        taken = 0
        while not self._stopped.wait(_QUICK_S if taken < _QUICK_SAMPLES else _STEADY_S):
            line = {"step": self._step(), "time": round(time.time(), 1), **self.read()}
            self._log.append([line if taken else {**line, "first": True}])
            taken += 1

    def start(self) -> None:
        """Start sampling."""
        self._thread.start()

    def stop(self) -> None:
        """Stop sampling, and wait up to a second for the thread to end."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)

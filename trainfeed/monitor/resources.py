"""Samples the first node's GPUs, CPU, memory and disks in the background. A source that fails leaves a gap."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Protocol

import psutil
import torch

from trainfeed.runtime import machine
from trainfeed.runtime.json_files import JsonLinesLog

Reading = dict[str, float]
_GIB = 2**30
_SCHEDULING = Path("/proc/self/schedstat")  # of the main thread, whichever thread reads it
_QUICK_SAMPLES, _QUICK_S, _STEADY_S = 60, 1.0, 5.0  # so that a short run has a chart too


def _cpu() -> Reading:
    shares = psutil.cpu_times_percent()
    reading = {"cpu_idle": shares.idle}
    if hasattr(shares, "iowait"):  # only Linux has it
        reading["iowait"] = shares.iowait
    return reading


def _memory() -> Reading:
    return {"memory_free_gib": machine.free_memory() / _GIB}


class _Rate:
    """Turns a counter into its growth per second. The first call has nothing to compare with, and returns nothing."""

    def __init__(self) -> None:
        self._read_at: float | None = None
        self._total = 0.0

    def __call__(self, name: str, total: float) -> Reading:
        now, reading = time.monotonic(), {}
        if self._read_at is not None:
            reading[name] = (total - self._total) / (now - self._read_at)
        self._read_at, self._total = now, total
        return reading


class _Utilization(Protocol):
    gpu: int  # per cent


class _MemoryInfo(Protocol):
    used: int  # bytes
    total: int


class Nvml(Protocol):
    """The part of pynvml that we use. Its handles are opaque."""

    def nvmlInit(self) -> None: ...

    def nvmlDeviceGetHandleByUUID(self, uuid: str, /) -> object: ...

    def nvmlDeviceGetUtilizationRates(self, handle: object, /) -> _Utilization: ...

    def nvmlDeviceGetMemoryInfo(self, handle: object, /) -> _MemoryInfo: ...

    def nvmlDeviceGetPowerUsage(self, handle: object, /) -> int:
        """Return the power in milliwatts."""


class Gpus:
    """Reads the GPUs of this node's ranks. They are found by UUID, since NVML ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, nvml: Nvml, uuids: list[str]) -> None:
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
        """Return the mean power, in watts."""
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


class ResourceSampler:
    """Appends a reading of every source to resources.jsonl at intervals, from a background thread."""

    def __init__(self, log: JsonLinesLog, step: Callable[[], int], more: list[Callable[[], Reading]]) -> None:
        self._log = log
        self._step = step
        self._swap_rate, self._disk_rate, self._queue_rate = _Rate(), _Rate(), _Rate()
        self._sources = [_cpu, self._core_wait, _memory, self._swap, self._disk, *more]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trainfeed-resources", daemon=True)

    def _core_wait(self) -> Reading:
        """Return the percentage of time in which the training loop was ready to run, but had no core."""
        queued_s = int(_SCHEDULING.read_text().split()[1]) / 1e9
        return self._queue_rate("core_wait", 100 * queued_s)

    def _swap(self) -> Reading:
        swap = psutil.swap_memory()
        return {
            "swap_gib": swap.used / _GIB,
            "swap_total_gib": swap.total / _GIB,
            **self._swap_rate("swap_mb_s", swap.sin / 1e6),
        }

    def _disk(self) -> Reading:
        counters = psutil.disk_io_counters()
        return self._disk_rate("disk_read_mb_s", counters.read_bytes / 1e6) if counters else {}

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

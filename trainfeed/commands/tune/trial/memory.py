"""Measures, inside a trial, how near one rank comes to each limit on its memory."""

import contextlib
import resource
from pathlib import Path

import psutil
import torch

from trainfeed.commands.tune.records import Gauge, TrialSpec


def _status(pid: int) -> dict[str, int]:
    """Return the sizes in /proc/PID/status, in bytes. psutil does not report peaks."""
    lines = [line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}


class Meter:
    """Applies the memory cap, and measures the peaks from then on. Create it just before the first step."""

    def __init__(self, device: torch.device, spec: TrialSpec, local_ranks: int) -> None:
        self._device, self._cap, self._host_bytes = device, spec.cap_bytes, spec.host_bytes // local_ranks
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        self._fullest = Gauge("memory", 0, self._host_bytes)
        with contextlib.suppress(OSError):  # otherwise the peak includes loading the model
            Path("/proc/self/clear_refs").write_text("5")
        if self._accelerator:
            self._accelerator.reset_peak_memory_stats(device)
            if self._cap:
                outside, total = self._outside_torch()
                self._accelerator.set_per_process_memory_fraction(min(max((self._cap - outside) / total, 0.0), 1.0))
        elif self._cap:
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            cap = self._cap if soft == resource.RLIM_INFINITY else min(self._cap, soft)
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))

    def _outside_torch(self) -> tuple[int, int]:
        """Return the bytes that the CUDA context, NCCL and other programs hold on the device, and its total size."""
        assert self._accelerator
        free, total = self._accelerator.mem_get_info(self._device)
        return total - free - self._accelerator.memory_reserved(self._device), total

    def fullest(self) -> Gauge:
        """Return the reading that came nearest to its limit so far, over all kinds of memory."""
        self._fullest = max([self._fullest, *self.read()], key=lambda gauge: gauge.share)
        return self._fullest

    def read(self) -> list[Gauge]:
        """Return the peak of each kind of memory."""
        own = _status(psutil.Process().pid)
        processes, workers_bytes = [own], 0
        for worker in psutil.Process().children():
            with contextlib.suppress(psutil.Error, OSError):  # it has ended
                workers_bytes += worker.memory_full_info().uss
                processes.append(_status(worker.pid))
        # Pages of files can be dropped and read again.
        gauges = [Gauge("memory", own["VmHWM"] - own["RssFile"] + workers_bytes, self._host_bytes)]
        for sizes in filter(None, processes):
            # The kernel keeps no peak of the data, but little else grows.
            data = sizes["VmPeak"] - sizes["VmSize"] + sizes["VmData"]
            for name, used, kind in (
                ("process memory", data, resource.RLIMIT_DATA),
                ("address space", sizes["VmPeak"], resource.RLIMIT_AS),
            ):
                if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                    gauges.append(Gauge(name, used, limit))
        if self._accelerator:
            # Not what is reserved: the allocator's cache grows until the device is full, whatever is needed.
            outside, total = self._outside_torch()
            used = self._accelerator.max_memory_allocated(self._device) + outside
            gauges.append(Gauge("GPU memory", used, min(self._cap or total, total)))
        return gauges

"""Connects a trial's processes to `tune` or `verify`, and has what both use there, such as the memory meter."""

import contextlib
import os
import re
import resource
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from trainfeed.commands.tune.records import EVENTS_FILE, Gauge, TrialSpec
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Patches

SEVERAL_GPUS = "One process drives several GPUs here. Start a rank for each, as with NPROC_PER_NODE."
_RANDOM_RATES = re.compile(r"dropout(_p|_prob)?$|drop_prob$|jitter_noise$|^neftune_noise_alpha$")
_HALF_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Channel:
    """A trial's link to the command that started it: the spec comes in, and events go out."""

    def __init__(self) -> None:
        self.spec, self.folder = TrialSpec.read(), TrialSpec.path().parent
        self.events = json_files.JsonLinesLog(self.folder / EVENTS_FILE)

    def tell(self, **event: object) -> None:
        """Send an event from the first rank only."""
        if World.of_launcher().is_rank0:
            self.events.append([event])

    def refuse(self, why: str) -> NoReturn:
        """Report why this run cannot be measured, and raise that as an error."""
        self.tell(refused=why)
        raise TrainfeedError(why)

    def end(self, world: World, **event: object) -> NoReturn:
        """Send the last event, and end the process. All ranks must call this."""
        self.tell(**event)
        world.all_gather_floats([0])  # a launcher may end all ranks when the first exits
        os._exit(0)  # a normal exit would save the model


def switch_dropout_off(patches: Patches, models: Iterable[torch.nn.Module]) -> None:
    """Set every random rate to 0, for steps whose loss is compared: the masks depend on a batch's shape."""
    for layer in (layer for model in models for layer in model.modules()):
        is_dropout = isinstance(layer, torch.nn.modules.dropout._DropoutNd)
        for name, value in list(vars(layer).items()):
            is_rate = name == "p" if is_dropout else _RANDOM_RATES.search(name)
            if is_rate and type(value) in (int, float) and value > 0:
                patches.replace(layer, name, 0.0)


def reduced_precision(options: Mapping[str, object], models: Iterable[torch.nn.Module]) -> str | None:
    """Return the reduced precision that a run computes in, such as "bf16", or None for full precision."""
    asked = [name for name in ("fp8", "bf16", "fp16", "tf32") if options.get(name)]
    stored = {weight.dtype for model in models for weight in model.parameters()}
    return next(iter(asked + [name for dtype, name in _HALF_TYPES.items() if dtype in stored]), None)


def wait_for(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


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

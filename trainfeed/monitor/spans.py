"""Times parts of a step on the device's own clock, without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainfeed.runtime.console import never_fatal

_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vision_encoder", "vpm", "vit")


def device_module(device: Any) -> Any:
    """torch.cuda or its like, or None where work is done by the time a call returns."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "synchronize") else None


class Spans:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._open: dict[str, Any] = {}
        self._closed: list[tuple[str, Any, Any]] = []
        self._hooks: list[Any] = []

    def _mark(self) -> Any:
        if self._device is None:
            return time.perf_counter()
        event = self._device.Event(enable_timing=True)
        event.record()
        return event

    @never_fatal
    def start(self, name: str) -> None:
        self._open[name] = self._mark()

    @never_fatal
    def stop(self, name: str) -> None:
        if name in self._open:
            self._closed.append((name, self._open.pop(name), self._mark()))

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        self.start(name)
        try:
            yield
        finally:
            self.stop(name)

    @never_fatal
    def watch_vision(self, model: Any) -> None:
        """Until the next `take`."""
        towers = (part for name, part in model.named_modules() if name.rpartition(".")[2] in _TOWER_NAMES)
        if (tower := next(towers, None)) is not None:
            self._hooks += [
                tower.register_forward_pre_hook(lambda *_: self.start("vision")),
                tower.register_forward_hook(lambda *_: self.stop("vision")),
            ]

    def take(self) -> dict[str, float]:
        """Wait for the device, or its queued work would be charged to the next fetch. Return each part's seconds."""
        if self._device is not None:
            self._device.synchronize()
        seconds: dict[str, float] = defaultdict(float)
        self._add_up(seconds)
        while self._hooks:
            self._hooks.pop().remove()
        self._open, self._closed = {}, []
        return seconds

    @never_fatal
    def _add_up(self, seconds: dict[str, float]) -> None:
        for name, start, stop in self._closed:
            seconds[name] += stop - start if self._device is None else start.elapsed_time(stop) / 1000

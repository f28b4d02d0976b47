"""Points in time on the device's own clock, which are set at once and read once the device has got there."""

import time
from dataclasses import dataclass
from typing import Protocol

import torch

from trainfeed.runtime.console import never_fatal


class DeviceEvent(Protocol):
    """What we use of torch.cuda.Event."""

    def record(self) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: "DeviceEvent", /) -> float:
        """In milliseconds. The device must have reached both."""


class DeviceModule(Protocol):
    """torch.cuda or its like."""

    def Event(self, *, enable_timing: bool) -> DeviceEvent: ...


def device_module(device: torch.device) -> DeviceModule | None:
    """None where work is done by the time a call returns."""
    module = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "Event"):
        return None
    return module


@dataclass(slots=True)
class TimePoint:
    """The device reaches it once it has done all that was queued before. An idle device reaches it at once."""

    host_s: float  # when it was set
    event: DeviceEvent | None = None  # without one, the host's clock serves

    def is_reached(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def seconds_until(self, later: "TimePoint") -> float:
        """Both must have been reached."""
        if self.event is None or later.event is None:
            return later.host_s - self.host_s
        return self.event.elapsed_time(later.event) / 1000


@dataclass(slots=True)
class TimeSpan:
    name: str
    start: TimePoint
    stop: TimePoint


def seconds_by_name(spans: list[TimeSpan]) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for span in spans:
        seconds[span.name] = seconds.get(span.name, 0.0) + span.start.seconds_until(span.stop)
    return seconds


class Timer:
    def __init__(self, device: DeviceModule | None) -> None:
        self._device = device

    def mark(self) -> TimePoint:
        mark = TimePoint(time.perf_counter())
        if self._device is not None:
            self._record(self._device, mark)
        return mark

    @never_fatal
    def _record(self, device: DeviceModule, mark: TimePoint) -> None:
        event = device.Event(enable_timing=True)
        event.record()
        mark.event = event

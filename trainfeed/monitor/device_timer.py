"""Marks points in time on the device's own clock. A mark is set without waiting, and read after it is reached."""

import time
from dataclasses import dataclass
from typing import Protocol

import torch

from trainfeed.runtime.console import never_fatal


class DeviceEvent(Protocol):
    """The part of `torch.cuda.Event` that we use."""

    def record(self) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, later: "DeviceEvent", /) -> float:
        """Return the milliseconds between two events. The device must have reached both."""


class DeviceModule(Protocol):
    """A module that makes events, such as `torch.cuda`."""

    def Event(self, *, enable_timing: bool) -> DeviceEvent: ...


def device_module(device: torch.device) -> DeviceModule | None:
    """Return torch's module for the device, or None if the device has no queue of work, as on a CPU."""
    module = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "Event"):
        return None
    return module


@dataclass(slots=True)
class TimePoint:
    """A point that the device reaches after all the work queued before it. An idle device reaches it at once."""

    host_s: float  # when it was set
    event: DeviceEvent | None = None  # without one, the host's clock is used

    def is_reached(self) -> bool:
        """Return whether the device has reached this point, without waiting."""
        return self.event is None or self.event.query()

    def wait(self) -> None:
        """Block until the device has reached this point."""
        if self.event is not None:
            self.event.synchronize()

    def seconds_until(self, later: "TimePoint") -> float:
        """Return the seconds from this point to a later one. The device must have reached both."""
        if self.event is None or later.event is None:
            return later.host_s - self.host_s
        return self.event.elapsed_time(later.event) / 1000


@dataclass(slots=True)
class TimeSpan:
    """A named interval between two time points."""

    name: str
    start: TimePoint
    stop: TimePoint


def seconds_by_name(spans: list[TimeSpan]) -> dict[str, float]:
    """Return the total seconds of the spans that have each name."""
    seconds: dict[str, float] = {}
    for span in spans:
        seconds[span.name] = seconds.get(span.name, 0.0) + span.start.seconds_until(span.stop)
    return seconds


class Timer:
    """Sets time points on a device's clock, or on the host's clock if there is no device."""

    def __init__(self, device: DeviceModule | None) -> None:
        self._device = device

    def mark(self) -> TimePoint:
        """Return a time point that follows all the work queued so far."""
        mark = TimePoint(time.perf_counter())
        if self._device is not None:
            self._record(self._device, mark)
        return mark

    @never_fatal
    def _record(self, device: DeviceModule, mark: TimePoint) -> None:
        event = device.Event(enable_timing=True)
        event.record()
        mark.event = event

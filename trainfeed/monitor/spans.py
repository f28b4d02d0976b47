"""Times the parts of a step on the device's own clock. A point is set without waiting, and read once it is reached."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

import torch

from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.patching import ModuleHook

_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vision_encoder", "vpm", "vit")
# These count only inside another span. Generation and evaluation run the same code at other times.
_INSIDE = {"vision": "forward", "generation": "rollout", "rewards": "rollout", "reading": "rollout"}


def device_module(device: torch.device) -> ModuleType | None:
    """Return torch's module for the device, or None if the device has no queue of work, as on a CPU."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "Event") else None


@dataclass(slots=True)
class TimePoint:
    """A point that the device reaches after all the work queued before it. An idle device reaches it at once."""

    host_s: float  # when it was set
    event: "torch.cuda.Event | None" = None  # without one, the host's clock is used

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
        return self.event.elapsed_time(later.event) / 1000  # it gives milliseconds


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

    def __init__(self, device: ModuleType | None) -> None:
        self._device = device

    def mark(self) -> TimePoint:
        """Return a time point that follows all the work queued so far."""
        mark = TimePoint(time.perf_counter())
        if self._device is not None:
            self._record(self._device, mark)
        return mark

    @never_fatal
    def _record(self, device: ModuleType, mark: TimePoint) -> None:
        event = device.Event(enable_timing=True)
        event.record()
        mark.event = event


class HostCopy:
    """A tensor that is copied from the device in the background, so that reading it later costs no wait."""

    def __init__(self, tensor: torch.Tensor) -> None:
        module, self._copied = device_module(tensor.device), TimePoint(0.0)
        if module is None or not hasattr(module, "current_stream"):
            self._tensor = tensor.clone()  # trainers scale a loss in place
        else:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._copied.event = module.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        """Return whether the copy has arrived, without waiting."""
        return self._copied.is_reached()

    def wait(self) -> torch.Tensor:
        """Return the tensor on the host, once it has arrived."""
        self._copied.wait()
        return self._tensor.cpu()


class Spans:
    """Records the time spans of the current step, and knows which one the host is in. These names are used:

    - "passes": one micro-batch, forward and backward.
    - "forward", inside "passes", and "vision" inside that.
    - "rollout", inside "passes": all that comes before the forward pass, in a trainer that generates. "generation",
      "rewards" and "reading" are inside that.
    - "engine_step", inside "passes": the optimizer's step, where the engine takes it in the backward pass.
    - "optimizer": from the end of the last batch to the end of the step.
    """

    def __init__(self, timer: Timer) -> None:
        self.batch = 0  # of this step, from 1: the last that has begun
        self._timer = timer
        self._open: dict[str, TimePoint] = {}
        self._closed: list[TimeSpan] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._is_past_forward = False

    def start(self, name: str) -> None:
        """Open a span. A name that counts only inside another span is ignored outside it."""
        if name in _INSIDE and _INSIDE[name] not in self._open:
            return
        if name == "passes":
            self.batch += 1
            self._is_past_forward = False
        self._open[name] = self._timer.mark()

    def stop(self, name: str) -> None:
        """Close a span, if it is open."""
        if name == "forward":
            self._is_past_forward = True
        start = self._open.pop(name, None)
        if start is not None:
            self._closed.append(TimeSpan(name, start, self._timer.mark()))

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        """Time the `with` block as a span."""
        self.start(name)
        try:
            yield
        finally:
            self.stop(name)

    def place(self, batches: int) -> str:
        """Describe where the host is, in a step of that many batches. Another thread may call this."""
        if "engine_step" in self._open:
            return "in the optimizer"
        if "generation" in self._open:
            return "in generation"
        if "rewards" in self._open:
            return "in the reward functions"
        if "forward" in self._open:
            return "in the forward pass"
        if "passes" in self._open and self._is_past_forward:
            return "in the backward pass"
        if "passes" in self._open or not self.batch:
            return "before the forward pass"
        return "after the backward pass" if self.batch < batches else "in the optimizer"

    @never_fatal
    def watch_vision(self, model: torch.nn.Module) -> None:
        """Time the model's vision tower until the next `take`."""
        for name, part in model.named_modules():
            if name.rpartition(".")[2] in _TOWER_NAMES:
                self._hooks.append(part.register_forward_pre_hook(ModuleHook(lambda *_: self.start("vision"))))
                self._hooks.append(part.register_forward_hook(ModuleHook(lambda *_: self.stop("vision"))))
                return

    def take(self) -> list[TimeSpan]:
        """Return the step's spans, and start a new step. The device may not have reached them yet."""
        while self._hooks:
            self._hooks.pop().remove()
        closed = self._closed
        self._open, self._closed, self.batch = {}, [], 0
        return closed

"""Marks the parts of a step, and knows which of them the host is in."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainfeed.monitor.device_timer import TimePoint, Timer, TimeSpan
from trainfeed.runtime.console import never_fatal

_TOWER_NAMES = ("visual", "vision_tower", "vision_model", "vision_encoder", "vpm", "vit")
# These count only inside another span. Generation and evaluation run the same code at other times.
_INSIDE = {"vision": "forward", "generation": "rollout", "rewards": "rollout", "reading": "rollout"}


class Spans:
    """Records the named time spans of the current step. These names are used:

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
        if self.batch < batches:
            return "after the backward pass"
        return "in the optimizer"

    @never_fatal
    def watch_vision(self, model: torch.nn.Module) -> None:
        """Time the model's vision tower until the next `take`."""
        for name, part in model.named_modules():
            if name.rpartition(".")[2] in _TOWER_NAMES:
                self._hooks.append(part.register_forward_pre_hook(lambda *_: self.start("vision")))
                self._hooks.append(part.register_forward_hook(lambda *_: self.stop("vision")))
                return

    def take(self) -> list[TimeSpan]:
        """Return the step's spans, and start a new step. The device may not have reached them yet."""
        while self._hooks:
            self._hooks.pop().remove()
        closed = self._closed
        self._open, self._closed, self.batch = {}, [], 0
        return closed

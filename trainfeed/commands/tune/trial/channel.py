"""Connects a trial's processes to `tune` or `verify`, and has the helpers that both use inside a trial."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NoReturn

import torch

from trainfeed.commands.tune.records import EVENTS_FILE, TrialSpec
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
        self._events = json_files.JsonLinesLog(self.folder / EVENTS_FILE)

    def tell(self, **event: object) -> None:
        """Send an event from the first rank only."""
        if World.of_launcher().is_rank0:
            self.tell_from_any_rank(**event)

    def tell_from_any_rank(self, **event: object) -> None:
        self._events.append([event])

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

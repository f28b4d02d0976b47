"""LLaMA-Factory's KTO trainer picks the model's inputs by name, and its list lacks those of video."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original, Patches

if TYPE_CHECKING:
    import torch

_VIDEO = "pixel_values_videos"


class LostVideo:
    """Watches the first batch with video, so that a version which passes it on gets no warning."""

    def __init__(self) -> None:
        self._has_looked = False

    def install(self, patches: Patches) -> None:
        patches.wrap(packages.module("llamafactory.train.kto.trainer").CustomKTOTrainer, "forward", self._forward)

    def _forward(
        self,
        original: Original,
        trainer: object,
        /,
        model: "torch.nn.Module",
        batch: Mapping[str, object],
        *args: object,
        **kwargs: object,
    ) -> object:
        if self._has_looked or _VIDEO not in batch:
            return original(trainer, model, batch, *args, **kwargs)
        self._has_looked = True
        with model.register_forward_pre_hook(_tell_if_lost, with_kwargs=True):
            return original(trainer, model, batch, *args, **kwargs)


def _tell_if_lost(_model: object, _args: object, inputs: Mapping[str, object]) -> None:
    if _VIDEO not in inputs:
        console.say(
            "LLaMA-Factory's KTO does not pass video to the model, so these rows train without seeing theirs. "
            "Use DPO, or KTO in ms-swift.",
            every_rank=True,
        )

"""Each batch's forward and backward pass: timed, and with fillers kept out of the loss."""

from collections.abc import Iterator

import torch
from transformers import Trainer

from trainfeed.feed.fillers import Batch
from trainfeed.feed.framework import LossKind
from trainfeed.feed.tags import Tag
from trainfeed.feed.window import Window
from trainfeed.runtime.patching import Original, Patches
from trainfeed.trainer import losses
from trainfeed.trainer.lifecycle import Lifecycle


class Passes:
    _window: Window

    def __init__(self, trainer: Trainer, lifecycle: Lifecycle, loss_kind: LossKind) -> None:
        self._trainer, self._lifecycle, self._loss_kind = trainer, lifecycle, loss_kind
        self._tags: Iterator[Tag] = iter(())
        self._tag: Tag | None = None  # of the batch being trained

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "training_step", self._train_batch)
        patches.wrap(self._trainer, "compute_loss", self._loss)

    def begin_step(self, window: Window) -> None:
        self._window, self._tags = window, iter(window.tags)

    def _train_batch(self, original: Original, /, *args: object, **kwargs: object) -> torch.Tensor:
        spans = self._lifecycle.monitor.spans
        self._tag = next(self._tags, Tag())
        try:
            with spans.of("passes"):
                return original(*args, **kwargs)
        finally:
            self._tag = None
            spans.start("optimizer")

    def _loss(
        self, original: Original, model: torch.nn.Module, inputs: Batch, /, *args: object, **kwargs: object
    ) -> object:
        if self._tag is None:  # an evaluation
            return original(model, inputs, *args, **kwargs)
        with self._lifecycle.monitor.spans.of("forward"):
            if self._tag.weightless:
                return losses.zero_loss(original, model, inputs, self._loss_kind == "tokens", **kwargs)
            loss = original(model, inputs, *args, **kwargs)
        scale = losses.training_scale(self._trainer, self._window, kwargs.get("num_items_in_batch"))
        if scale == 1:
            return loss
        return (loss[0] * scale, *loss[1:]) if isinstance(loss, tuple) else loss * scale

"""Supports DeepSpeed's engine, which takes the optimizer's step inside the backward pass, and may own the schedule."""

import functools
from typing import Protocol

from packaging.version import Version
from transformers import Trainer

from trainfeed.monitor.spans import Spans
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches


class _Schedule(Protocol):
    def step(self) -> None: ...


class _Engine(Protocol):
    global_steps: int
    lr_scheduler: _Schedule | None

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None: ...


def _engine_of(trainer: Trainer) -> _Engine | None:
    return trainer.deepspeed if trainer.is_deepspeed_enabled else None


def install(patches: Patches, trainer: Trainer, spans: Spans) -> None:
    """Patch the engine, once the loop has built it. Do nothing in a run without DeepSpeed."""
    engine = _engine_of(trainer)
    if engine is None:
        return
    patches.wrap(engine, "step", functools.partial(_timed_step, spans))
    if Version(packages.module("accelerate").__version__).release < (1, 8):
        patches.wrap(trainer, "training_step", functools.partial(_set_accumulation_boundary, trainer, engine))


def _timed_step(spans: Spans, original: Original, /, *args: object, **kwargs: object) -> object:
    with spans.of("engine_step"):
        return original(*args, **kwargs)


def _set_accumulation_boundary(
    trainer: Trainer, engine: _Engine, original: Original, /, *args: object, **kwargs: object
) -> object:
    """Tell the engine where a step ends. By its own count, it carries a short last step over into the next epoch."""
    engine.set_gradient_accumulation_boundary(trainer.accelerator.sync_gradients)
    return original(*args, **kwargs)


def count_skipped_step(trainer: Trainer) -> None:
    """Count a step that the engine did not take. It names its checkpoints by that count."""
    engine = _engine_of(trainer)
    if engine is None:
        return
    engine.global_steps += 1
    if engine.lr_scheduler is not None:
        engine.lr_scheduler.step()

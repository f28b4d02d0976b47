"""Fixes the training loop of older transformers and accelerate versions from outside."""

import inspect
from typing import Any

import accelerate
import transformers
from packaging.version import Version
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from trainfeed.errors import HookError
from trainfeed.loader.loaders import TrackedLoader
from trainfeed.runtime.patching import Original, Patches
from trainfeed.schedule.layout import ceil_div

OLDEST = "4.51.0"


def _is_before(version: str) -> bool:
    return Version(transformers.__version__).release < Version(version).release


def refuse_if_too_old() -> None:
    """Raise HookError for a transformers that we cannot support."""
    if _is_before(OLDEST):
        raise HookError(
            f"transformers {transformers.__version__} miscounts epochs in ways that trainfeed cannot fix. "
            "Run: pip install 'transformers>=4.51.3'"
        )


class _RoundedUp:
    def __init__(self, loader: TrackedLoader, length: int) -> None:
        self.dataset = loader.dataset
        self._length = length

    def __len__(self) -> int:
        return self._length


def count_the_short_step(original: Original, args: TrainingArguments, loader: object, *rest: Any) -> Any:
    """Count each epoch's short last step. In 4.51 the total leaves it out, so the run would end early."""
    if _is_before("4.52.0") and isinstance(loader, TrackedLoader) and loader.batches:
        accumulation = args.gradient_accumulation_steps
        loader = _RoundedUp(loader, ceil_div(loader.batches, accumulation) * accumulation)
    return original(args, loader, *rest)


def tell_deepspeed_where_steps_end(trainer: Trainer, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Do what accelerate does from 1.8. By its own count, the engine carries a short last step into the next epoch."""
    if trainer.is_deepspeed_enabled and Version(accelerate.__version__).release < (1, 8):
        trainer.deepspeed.set_gradient_accumulation_boundary(trainer.accelerator.sync_gradients)
    return original(*args, **kwargs)


def weighing_a_short_step(trainer: Trainer, batches: int, token_count: object) -> Patches:
    """Return patches for one micro-batch. Before 4.55, even a short last step is divided by the full accumulation."""
    patches = Patches()
    is_mean_of_batches = token_count is None or not trainer.model_accepts_loss_kwargs
    if batches != trainer.args.gradient_accumulation_steps and is_mean_of_batches and _is_before("4.55.0"):
        patches.replace(trainer.args, "gradient_accumulation_steps", batches)
    return patches


def restarts_its_count() -> bool:
    """Return whether a resumed epoch counts its batches from 0, yet needs the full length to take its last step.

    Such a loop must be told the length of what is left.
    """
    return "steps_skipped" in inspect.unwrap(Trainer._inner_training_loop).__code__.co_varnames


def skip_first_batches(original: Original, loader: DataLoader, *args: object, **kwargs: object) -> object:
    """Leave our loader as it is: it skips by itself, and the one that 4.x builds would replay epoch 1's shuffle."""
    return loader if isinstance(loader, TrackedLoader) else original(loader, *args, **kwargs)


def load_fsdp_optimizer(original: Original, plugin: Any, /, *args: Any, **kwargs: object) -> object:
    """Load all of the optimizer's state from a sharded FSDP2 checkpoint.

    accelerate 1.11 reads only the entries that the optimizer has already. A new optimizer has none, so the run would
    continue without its moments, and say nothing.
    """
    with Patches() as patches:
        is_sharded_fsdp2 = getattr(plugin, "fsdp_version", 1) == 2 and "SHARDED" in str(plugin.state_dict_type)
        is_fixed = "get_optimizer_state_dict" in inspect.unwrap(original).__code__.co_names
        if is_sharded_fsdp2 and not is_fixed:
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

            _, optimizer, model, *_ = args
            entries = get_optimizer_state_dict(model, optimizer)
            patches.replace(optimizer, "state_dict", lambda: entries)
        return original(plugin, *args, **kwargs)

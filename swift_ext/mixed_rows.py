"""Keeps the ranks in sync when one has a batch of text and another has media.

Outside DeepSpeed, ms-swift 4 lets such a batch skip Qwen3-VL's vision tower. DDP then waits for gradients that never
come, unless it looks for unused parameters, and FSDP waits for the tower's weights to be gathered.
"""

from accelerate import DistributedType
from transformers import Trainer

from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches


def train(original: Original, trainer: Trainer, /, *args: object, **kwargs: object) -> object:
    """Train with the vision tower either allowed to stay unused, or always run."""
    with Patches() as patches:
        if trainer.args.world_size > 1:
            _keep_together(patches, trainer)
        return original(trainer, *args, **kwargs)


def _keep_together(patches: Patches, trainer: Trainer) -> None:
    # ms-swift leaves `origin_forward` on the models to which it has given a second `forward` method, for DeepSpeed.
    parts = (part for part in trainer.model.modules() if "origin_forward" in vars(part))
    towers = [part.visual for part in parts if hasattr(part, "visual")]
    if not towers or trainer.is_deepspeed_enabled:
        return
    if trainer.accelerator.distributed_type == DistributedType.FSDP:
        _always_run_the_tower(patches)
    elif any(weight.requires_grad for tower in towers for weight in tower.parameters()):
        args = trainer.args
        # DDP cannot look for unused parameters under reentrant checkpointing, which ms-swift uses only if asked to.
        is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
        if args.ddp_find_unused_parameters is False or is_reentrant:
            _always_run_the_tower(patches)
            return
        # A step of text alone then leaves the tower as it is, as on one rank.
        patches.replace(args, "ddp_find_unused_parameters", True)
        if handler := trainer.accelerator.ddp_handler:  # transformers 5 has read the argument already
            patches.replace(handler, "find_unused_parameters", True)


def _always_run_the_tower(patches: Patches) -> None:
    """Switch to ms-swift's `forward` for DeepSpeed, which runs the tower once for each batch.

    For a batch of text, it uses a blank image with a weight of 0.
    """
    models = packages.module("swift.model.models.qwen", "swift.llm.model.model.qwen")
    patches.replace(models, "is_deepspeed_enabled", lambda: True)

"""Switches `balance_steps` on for one loop, as far as its real trainer, model and engine allow."""

import dataclasses
from collections.abc import Collection

import torch
from transformers import Trainer

from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balance, Balancer
from trainfeed.balance.lengths import Lengths
from trainfeed.grouping.grouper import Grouping
from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import MapStyleLoader, TrackedLoader, base_loader
from trainfeed.runtime.session import Session
from trainfeed.schedule.plan import Plan

# Whoever replaces one of these may weigh the batches, or choose them, in a way of their own.
_DECISIVE = ("compute_loss", "training_step", "get_batch_samples", "get_train_dataloader", "_get_train_sampler")


def rules_of(trainer: Trainer, framework: Framework) -> BalanceRules:
    """Return what `balance_steps` may move, given this trainer's loss, model and engine."""
    rules = _of_the_loss(trainer, framework)
    if rules.moves == "nothing":
        return rules
    if foreign := foreign_code(trainer, framework.packages, _DECISIVE):
        return loss_rules.unknown(foreign)
    if not framework.knows_collator and framework.loss_kind_of(trainer) != "tokens":
        return loss_rules.unknown(f"the loss of {type(trainer.model).__name__}")
    layers = list(trainer.model.modules())
    if any(isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) for layer in layers):
        return loss_rules.unknown("a model with batch normalisation")
    if rules.moves == "samples" and trainer.args.n_gpu > 1:
        rules = dataclasses.replace(rules, moves="batches", why="DataParallel splits each batch among the devices")
    elif rules.moves == "samples" and any(getattr(at, "rope_type", None) in ("dynamic", "longrope") for at in layers):
        rules = dataclasses.replace(rules, moves="batches", why="the model scales its positions by a batch's length")
    return dataclasses.replace(rules, lockstep=in_lockstep(trainer, framework))


def _of_the_loss(trainer: Trainer, framework: Framework) -> BalanceRules:
    counts_tokens = bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
    return framework.balance_rules(trainer.args, counts_tokens)


def foreign_code(trainer: Trainer, packages: Collection[str], methods: Collection[str]) -> str | None:
    """Return the name of one of these methods, or of a loss function, that comes from none of `packages`."""

    def is_known(function: object) -> bool:
        function = getattr(function, "func", function)  # of a partial
        return str(getattr(function, "__module__", "")).partition(".")[0] in packages

    for kind in type(trainer).__mro__:
        for name in methods:
            if name in vars(kind) and not is_known(vars(kind)[name]):
                return f"{kind.__name__}.{name}"
    if trainer.compute_loss_func and not is_known(trainer.compute_loss_func):
        return "your compute_loss_func"
    return None


def in_lockstep(trainer: Trainer, framework: Framework) -> bool:
    """Return whether the ranks wait for each other in every micro-batch, and not only once a step."""
    if _of_the_loss(trainer, framework).lockstep:
        return True
    accelerator = trainer.accelerator
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or trainer.is_fsdp_enabled:
        return True
    return loss_rules.syncs_every_micro_batch(trainer.args, plugin.zero_stage if plugin else 0)


def switch_on(
    trainer: Trainer, session: Session, framework: Framework, tracked: TrackedLoader, plan: Plan, grouping: Grouping
) -> Balance:
    """Give the batch sampler a balancer if one applies (a collective). The loader must be resumed and sized first."""
    world, settings = session.world, session.settings
    has_media = isinstance(tracked, MapStyleLoader) and tracked.collator.samples.has_media
    balance = Balance.decide(settings, grouping.of_passes(rules_of(trainer, framework)), plan, has_media)
    if not balance.is_on:
        return balance
    assert isinstance(tracked, MapStyleLoader)
    lengths = Lengths(session, world, tracked.collator.samples, tracked.collator.row_ids, framework.lengths_key())
    merge = grouping.grouper.costs if grouping.grouper else None
    balancer = Balancer(balance.rules, plan, lengths, tracked.collator.samples.modalities(), world, merge)
    # The batch sampler measures as the loader reads ahead, and all ranks must get there together.
    loader = base_loader(tracked.loader)
    reads_ahead_alike = len(set(world.all_gather_list([(loader.num_workers, loader.prefetch_factor)]))) == 1
    start, order = tracked.slots.preview()
    forecast = balancer.begin(order, start.epoch, start.samples, reads_ahead_alike)
    # A script's own collator may be what makes the tokens.
    if not framework.knows_collator and lengths.tokens.any() and lengths.tokens.max() <= 0:
        return Balance.ruled_out(settings, "no sample of the dataset gives input_ids", has_media)
    tracked.slots.balancer = balancer
    return dataclasses.replace(balance, forecast=forecast)

"""Makes Megatron-SWIFT's loop drive the probe, inside a trial of `trainfeed tune`."""

import itertools
from collections.abc import Iterator
from types import ModuleType

import torch
from torch.utils.data import DataLoader, Sampler

from swift_ext.megatron.loop import MegatronTrainer
from trainfeed.balance.loss_rules import MEAN_OF_BATCHES
from trainfeed.commands.tune.records import Weighting
from trainfeed.commands.tune.trial.probe import Loop, Probe
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.trainer.attachment import FrameworkSession


class _WithHeavySteps:
    """Wraps the stock sampler, and swaps in the stress test's batches. Steps are counted across epochs."""

    def __init__(self, stock: Sampler, probe: Probe) -> None:
        self._stock, self._probe = stock, probe
        self._batches = itertools.count()

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[list[int]]:
        stress = self._probe.stress
        for batch in self._stock:
            step, place = divmod(next(self._batches), stress.accumulation)
            yield stress.samples(step + 1, place) or batch


def install(session: FrameworkSession) -> None:
    """Patch the trainer's class. These wraps run inside those that `MegatronRun` puts on the instance."""
    probe = Probe(session)

    def make_loaders(original: Original, /, *args: object, **kwargs: object) -> tuple[DataLoader, DataLoader | None]:
        loader, evaluation = original(*args, **kwargs)
        vars(loader).update(batch_sampler=_WithHeavySteps(loader.batch_sampler, probe))
        return loader, evaluation

    def call_event(original: Original, trainer: MegatronTrainer, event: str, /, **kwargs: dict[str, float]) -> None:
        if event == "on_log":
            probe.logged(kwargs["logs"])
        original(trainer, event, **kwargs)
        if event == "on_train_begin":
            probe.begin(_loop_of(trainer))
        trainer.state.should_save = trainer.state.should_eval = False

    def wrap_trainer(module: ModuleType) -> None:
        session.patches.wrap(module.BaseMegatronTrainer, "_prepare_dataloader", make_loaders)
        session.patches.wrap(module.BaseMegatronTrainer, "call_event", call_event)

    session.patches.when_imported("swift.megatron.trainers.base", wrap_trainer)


def _loop_of(trainer: MegatronTrainer) -> Loop:
    args, ranks = trainer.args, packages.module("megatron.core.parallel_state").get_data_parallel_world_size()
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    experts = trainer.config.num_moe_experts or 0
    geometry = ranks, args.micro_batch_size, args.global_batch_size // args.micro_batch_size // ranks
    return Loop(device, trainer.unwrapped_models, *geometry, None, True, *_weighting(trainer, experts), experts)


def _weighting(trainer: MegatronTrainer, experts: int) -> tuple[Weighting, str]:
    if not trainer.args.calculate_per_token_loss:
        return "batches", MEAN_OF_BATCHES
    if experts and trainer.config.moe_aux_loss_coeff:
        return "batches", "a router's auxiliary loss reads a whole batch"
    return "tokens", "the loss weighs all of a step's tokens alike"

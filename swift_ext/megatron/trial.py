"""Makes Megatron-SWIFT's loop drive the probe, inside a trial of `trainfeed tune`."""

import itertools
from collections.abc import Iterator

from torch.utils.data import DataLoader, Sampler

from swift_ext.megatron.loop import MegatronTrainer, current_device
from trainfeed.balance.loss_rules import MEAN_OF_BATCHES
from trainfeed.commands.tune.records import Weighting
from trainfeed.commands.tune.trial.probe import Loop, Probe
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original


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


class MegatronProbe(Probe):
    """Measures a Megatron-SWIFT run as a trial. `MegatronRun.watch` adds these two wrappers to its own."""

    def before_training(self, trainer: MegatronTrainer) -> None:
        self._trainer = trainer

    def prepare_loaders(self, original: Original, /, *args: object, **kwargs: object) -> tuple[DataLoader, object]:
        """Put the stress test's batches into the training loader."""
        loader, evaluation = original(*args, **kwargs)
        vars(loader).update(batch_sampler=_WithHeavySteps(loader.batch_sampler, self))
        return loader, evaluation

    def call_event(self, original: Original, event: str, /, **kwargs: dict[str, float]) -> None:
        """Give the loop's events to the probe, and cancel all saves and evaluations."""
        if event == "on_log":
            self.logged(kwargs["logs"])
        original(event, **kwargs)
        if event == "on_train_begin":
            self.begin(_loop_of(self._trainer))
        self._trainer.state.should_save = self._trainer.state.should_eval = False


def _loop_of(trainer: MegatronTrainer) -> Loop:
    args, ranks = trainer.args, packages.module("megatron.core.parallel_state").get_data_parallel_world_size()
    experts = trainer.config.num_moe_experts or 0
    geometry = ranks, args.micro_batch_size, args.global_batch_size // args.micro_batch_size // ranks
    return Loop(
        current_device(), trainer.unwrapped_models, *geometry, None, True, *_weighting(trainer, experts), experts
    )


def _weighting(trainer: MegatronTrainer, experts: int) -> tuple[Weighting, str]:
    if not trainer.args.calculate_per_token_loss:
        return "batches", MEAN_OF_BATCHES
    if experts and trainer.config.moe_aux_loss_coeff:
        return "batches", "a router's auxiliary loss reads a whole batch"
    return "tokens", "the loss weighs all of a step's tokens alike"

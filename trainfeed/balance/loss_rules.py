"""Says what `balance_steps` may move for each way of weighting a loss. Adapters say which their framework uses."""

import dataclasses
from typing import Protocol

from trainfeed.balance.arrange import BalanceRules


class LossArguments(Protocol):
    """Lists the trainer's arguments that these rules read."""

    average_tokens_across_devices: bool
    include_num_input_tokens_seen: bool | str
    label_smoothing_factor: float
    neftune_noise_alpha: float | None


MEAN_OF_BATCHES = "the loss takes the mean of each batch"
_OWN_COUNT = "each rank divides by its own count of tokens (average_tokens_across_devices is false)"


def by_tokens(args: LossArguments) -> BalanceRules:
    """Return the rules for a loss that is a sum over the step's tokens, divided by their number."""
    if args.neftune_noise_alpha:
        return by_batches(args, True, "NEFTune scales its noise by a batch's length")
    if not args.average_tokens_across_devices:
        return BalanceRules("samples", _OWN_COUNT, crosses_ranks=False)
    return BalanceRules("samples", "the loss weighs all of a step's tokens alike")


def by_batches(args: LossArguments, counts_tokens: bool, why: str | None = None) -> BalanceRules:
    """Return the rules for a sum of one term per batch. With `counts_tokens`, a term may use the step's token count."""
    if counts_tokens and not args.average_tokens_across_devices:
        return BalanceRules("batches", f"{why or MEAN_OF_BATCHES}, and {_OWN_COUNT}", crosses_ranks=False)
    return BalanceRules("batches", why) if why else BalanceRules("batches", MEAN_OF_BATCHES, term="mean")


def by_the_model(args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """Return the rules for a model's own loss, which can take the step's count of tokens and ignore it."""
    rules = by_batches(args, counts_tokens, "the model's own loss may take the mean of each batch")
    return dataclasses.replace(rules, term="model")


def unknown(what: str) -> BalanceRules:
    """Return rules that move nothing, for a loss or model whose weighting we do not know."""
    why = f"trainfeed cannot be sure that {what} gives the same gradient in another arrangement"
    return BalanceRules("nothing", why)


def coupled(what: str) -> BalanceRules:
    """Return rules that move nothing, for a loss term that is shared by the ranks or carried between micro-batches."""
    return BalanceRules("nothing", f"{what} makes a batch's loss depend on other ranks' or earlier batches")


def syncs_every_micro_batch(args: LossArguments, zero_stage: int) -> bool:
    """Return whether the ranks synchronize in every micro-batch.

    ZeRO-2 shards each micro-batch's gradients, and ZeRO-3 its weights too. The count of tokens seen is also gathered
    there.
    """
    return zero_stage >= 2 or args.include_num_input_tokens_seen not in (False, "no")

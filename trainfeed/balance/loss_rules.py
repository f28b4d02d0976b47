"""What each way of weighting a loss lets `balance_steps` move. Adapters say which their framework uses."""

from typing import Protocol

from trainfeed.balance.arrange import BalanceRules


class LossArguments(Protocol):
    """What is read of the trainer's arguments."""

    average_tokens_across_devices: bool
    include_num_input_tokens_seen: bool | str
    label_smoothing_factor: float
    neftune_noise_alpha: float | None


MEAN_OF_BATCHES = "the loss takes the mean of each batch"
# A model can take the step's count of tokens, and ignore it.
MODELS_OWN = "the model's own loss may take the mean of each batch"
_OWN_COUNT = "each rank divides by its own count of tokens (average_tokens_across_devices is false)"


def by_tokens(args: LossArguments) -> BalanceRules:
    """For a loss that is a sum over the step's tokens, divided by their number."""
    if args.neftune_noise_alpha:
        return by_batches(args, True, "NEFTune scales its noise by a batch's length")
    if not args.average_tokens_across_devices:
        return BalanceRules("samples", _OWN_COUNT, crosses_ranks=False)
    return BalanceRules("samples", "the loss weighs all of a step's tokens alike")


def by_batches(args: LossArguments, counts_tokens: bool, why: str = MEAN_OF_BATCHES) -> BalanceRules:
    """For a loss that adds up a term for each batch. With `counts_tokens`, a term may depend on the step's tokens."""
    if counts_tokens and not args.average_tokens_across_devices:
        return BalanceRules("batches", f"{why}, and {_OWN_COUNT}", crosses_ranks=False)
    return BalanceRules("batches", why)


def unknown(what: str) -> BalanceRules:
    return BalanceRules("nothing", f"trainfeed cannot vouch that {what} gives the same gradient in another arrangement")


def tied(what: str) -> BalanceRules:
    """For a loss with a term that the ranks' batches of one pass share, or that runs on from pass to pass."""
    return BalanceRules("nothing", f"{what} ties a batch's loss to the batches beside and before it")


def meets_in_every_pass(args: LossArguments, zero_stage: int) -> bool:
    """ZeRO-2 shares out each pass's gradients, and ZeRO-3 its weights too. A count of tokens is gathered there."""
    return zero_stage >= 2 or args.include_num_input_tokens_seen not in (False, "no")

"""Describes how the loss of each LLaMA-Factory stage weights the samples of a step."""

from collections.abc import Mapping

from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments

_LOSSES_OF_ONE_BATCH = ("sigmoid", "hinge", "ipo", "orpo", "simpo")


def rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """Return what `balance_steps` may move. With a processor (any multimodal model), the loss is a mean per batch."""
    stage = options["stage"]
    if stage == "sft" and options.get("use_asft_loss"):
        return BalanceRules("batches", "ASFT adds up each rank's batch means", crosses_ranks=False)
    if stage == "sft" and (options.get("use_dft_loss") or options.get("use_eaft_loss")):
        return loss_rules.by_tokens(args)
    if stage in ("sft", "pt") and counts_tokens:
        return loss_rules.by_batches(args, True, loss_rules.MODELS_OWN)
    if stage == "dpo" and options.get("pref_bco_weight"):
        return loss_rules.coupled("BCO's running mean")
    if stage == "dpo" and options["pref_loss"] not in _LOSSES_OF_ONE_BATCH:
        return loss_rules.unknown(f"pref_loss {options['pref_loss']}")
    if stage in ("sft", "pt", "dpo", "rm"):
        return loss_rules.by_batches(args, False)
    return (
        loss_rules.coupled("KTO's estimate of the KL term") if stage == "kto" else loss_rules.unknown(f"stage {stage}")
    )

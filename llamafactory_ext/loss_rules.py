"""How each of LLaMA-Factory's stages weighs a step's samples."""

from collections.abc import Mapping

from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments

_LOSSES_OF_ONE_BATCH = ("sigmoid", "hinge", "ipo", "orpo", "simpo")


def rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """With a processor, as every multimodal model has, its trainers take the mean of each batch."""
    stage = options["stage"]
    if stage == "sft" and options.get("use_asft_loss"):
        return BalanceRules("batches", "ASFT adds up each rank's batch means", crosses_ranks=False)
    if stage == "sft" and (options.get("use_dft_loss") or options.get("use_eaft_loss")):
        return loss_rules.by_tokens(args)
    if stage in ("sft", "pt") and counts_tokens:
        return loss_rules.by_batches(args, True, loss_rules.MODELS_OWN)
    if stage == "dpo" and options.get("pref_bco_weight"):
        return loss_rules.tied("BCO's running mean")
    if stage == "dpo" and options["pref_loss"] not in _LOSSES_OF_ONE_BATCH:
        return loss_rules.unknown(f"pref_loss {options['pref_loss']}")
    if stage in ("sft", "pt", "dpo", "rm"):
        return loss_rules.by_batches(args, False)
    return loss_rules.tied("KTO's estimate of the KL term") if stage == "kto" else loss_rules.unknown(f"stage {stage}")

"""How each of LLaMA-Factory's stages weighs a step's samples."""

from collections.abc import Mapping

from trainfeed.feed import weighting
from trainfeed.feed.weighting import LossArguments
from trainfeed.schedule.balance import Rules

_LOSSES_OF_ONE_BATCH = ("sigmoid", "hinge", "ipo", "orpo", "simpo")


def rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> Rules:
    """With a processor, as every multimodal model has, its trainers take the mean of each batch."""
    stage = options["stage"]
    if stage == "sft" and options.get("use_asft_loss"):
        return Rules("batches", "ASFT adds up each rank's batch means", crosses_ranks=False)
    if stage == "sft" and (options.get("use_dft_loss") or options.get("use_eaft_loss")):
        return weighting.by_tokens(args)
    if stage in ("sft", "pt") and counts_tokens:
        return weighting.by_batches(args, True, weighting.MODELS_OWN)
    if stage == "dpo" and options.get("pref_bco_weight"):
        return weighting.tied("BCO's running mean")
    if stage == "dpo" and options["pref_loss"] not in _LOSSES_OF_ONE_BATCH:
        return weighting.unknown(f"pref_loss {options['pref_loss']}")
    if stage in ("sft", "pt", "dpo", "rm"):
        return weighting.by_batches(args, False)
    return weighting.tied("KTO's estimate of the KL term") if stage == "kto" else weighting.unknown(f"stage {stage}")

"""Describes LLaMA-Factory's datasets, losses and prediction file to the core."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

from llamafactory_ext.data.packs import LlamaFactorySamples
from llamafactory_ext.video import fit_videos
from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments
from trainfeed.loader.framework import Framework
from trainfeed.rows.ledger import PredictionFile
from trainfeed.rows.samples import Samples
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from transformers import Trainer

_LOSSES_OF_ONE_BATCH = ("sigmoid", "hinge", "ipo", "orpo", "simpo")
_CHANGE_THE_MODEL = ("use_unsloth", "use_kt", "mixture_of_depths", "shift_attn")


class LlamaFactory(Framework):
    """Answers the core's questions about a LLaMA-Factory run, from the run's arguments."""

    knows_collator = True
    packages = ("transformers", "trl", "llamafactory")
    samples_class = LlamaFactorySamples

    def samples(self, dataset: Dataset) -> Samples:
        return LlamaFactorySamples(dataset, self.unread_columns)

    def averages_over_samples(self, trainer: "Trainer") -> bool:
        return self.options["stage"] in ("dpo", "kto", "rm")

    def prediction_file(self, trainer: "Trainer") -> PredictionFile | None:
        path = Path(trainer.args.output_dir, "generated_predictions.jsonl")
        return PredictionFile(path, "save_predictions", appends=False) if hasattr(trainer, "save_predictions") else None

    def balance_rules(self, args: LossArguments, counts_tokens: bool) -> BalanceRules:
        return loss_rules_of(self.options, args, counts_tokens)

    def why_no_sharing(self) -> str | None:
        if self.options.get("packing"):
            return "the rows of a pack are one sequence"
        return self._why_model_is_unknown()

    def why_no_label_logits(self) -> str | None:
        if self.options["stage"] == "pt":
            return "every token has a label in pre-training"
        if self.options.get("use_asft_loss"):
            return "it is not known to be exact for ASFT"
        return self._why_model_is_unknown()

    def _why_model_is_unknown(self) -> str | None:
        name = next((name for name in _CHANGE_THE_MODEL if self.options.get(name)), None)
        return name and f"it is not known to be exact with {name}"

    def why_no_grouping(self, args: Any, settings: Settings) -> str | None:
        rules, options = loss_rules_of(self.options, args, counts_tokens=False), self.options
        if rules.moves != "samples" and rules.term is None:
            return rules.why
        takes_means = options["stage"] == "sft" and rules.term
        if takes_means and (args.label_smoothing_factor or options["enable_liger_kernel"]):
            return "label smoothing and fused losses, such as Liger's, take the mean of a whole pass"
        return super().why_no_grouping(args, settings)

    def why_no_fit(self) -> str | None:
        if self.options["stage"] == "pt":
            return "pre-training reads no video"
        return fit_videos.why_not(str(self.options["template"]))


def loss_rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """Return what `balance_steps` may move. With a processor (any multimodal model), the loss is a mean per batch."""
    stage = options["stage"]
    if stage == "sft" and options.get("use_asft_loss"):
        return BalanceRules("batches", "ASFT adds up each rank's batch means", crosses_ranks=False)
    if stage == "sft" and (options.get("use_dft_loss") or options.get("use_eaft_loss")):
        return loss_rules.by_tokens(args)
    if stage in ("sft", "pt") and counts_tokens:
        return loss_rules.by_the_model(args, True)
    if stage == "dpo" and options.get("pref_bco_weight"):
        return loss_rules.coupled("BCO's running mean")
    if stage == "dpo" and options["pref_loss"] not in _LOSSES_OF_ONE_BATCH:
        return loss_rules.unknown(f"pref_loss {options['pref_loss']}")
    if stage in ("sft", "pt", "dpo", "rm"):
        return loss_rules.by_batches(args, False)
    return (
        loss_rules.coupled("KTO's estimate of the KL term") if stage == "kto" else loss_rules.unknown(f"stage {stage}")
    )

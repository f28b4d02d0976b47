"""Describes how each ms-swift loss weights the samples of a step, and which arguments change their lengths."""

import dataclasses
import json
from collections.abc import Mapping

from swift_ext.modules import swift_module
from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments
from trainfeed.monitor.facts import video_variables
from trainfeed.reading.session import ReadingSession

IN_MEGATRON = BalanceRules("nothing", "Megatron-SWIFT's own sampler shares out the rows")
_PAIRED = ("dpo", "orpo", "simpo", "cpo", "rm")
_SHAPE_TOKENS = (
    *("model", "template", "system", "use_chat_template", "agent_template", "task_type", "rlhf_type", "columns"),
    *("max_length", "truncation_strategy", "max_pixels"),
)


def rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """Return what `balance_steps` may move in a run with these arguments."""
    if options.get("rlhf_type"):
        rules = _of_rlhf(options, args)
    elif options["task_type"] == "causal_lm":
        rules = _of_causal_lm(options, args, counts_tokens)
    elif options["task_type"] == "seq_cls" and not options.get("loss_type"):
        rules = loss_rules.by_batches(args, False)
    else:
        rules = loss_rules.unknown(f"the loss of task_type {options['task_type']}")
    return dataclasses.replace(rules, pads=not (options.get("padding_free") or options.get("packing")))


def _of_causal_lm(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
    """Return the rules for SFT. ms-swift scales each batch's mean by that batch's share of the step's tokens."""
    if options.get("loss_type") not in (None, "cross_entropy"):
        return loss_rules.unknown(f"loss_type {options['loss_type']}")
    own_loss = getattr(template_class(str(options["template"])), "compute_sft_loss", None)
    if own_loss is not getattr(swift_module("template").Template, "compute_sft_loss", None):
        return loss_rules.unknown(f"the loss of the {options['template']} template")
    if args.label_smoothing_factor or not counts_tokens:
        return loss_rules.by_batches(args, counts_tokens)
    if getattr(options.get("model_info"), "is_moe_model", False):
        return loss_rules.by_batches(args, True, "a router's auxiliary loss reads a whole batch")
    return loss_rules.by_tokens(args)


def _of_rlhf(options: Mapping[str, object], args: LossArguments) -> BalanceRules:
    kind = options["rlhf_type"]
    if kind == "kto":
        return loss_rules.coupled("KTO's estimate of the KL term")
    if kind not in _PAIRED:
        return loss_rules.unknown(f"rlhf_type {kind}")
    if "bco" in str(options.get("loss_type")):
        return loss_rules.coupled("BCO's running mean")
    return dataclasses.replace(loss_rules.by_batches(args, False), lockstep=True)  # micro-batches gather metrics


def template_class(name: str) -> type:
    """Return the class of the template with this name."""
    found: type = swift_module("templates").TEMPLATE_MAPPING[name].template_cls
    return found


def lengths_key(options: Mapping[str, object]) -> str:
    """Return a cache key that holds everything that changes a sample's number of tokens."""
    tokens_key = ReadingSession.current().tokens_key
    shaping = {name: options.get(name) for name in _SHAPE_TOKENS}
    return json.dumps([shaping, video_variables(), tokens_key], sort_keys=True, default=str)

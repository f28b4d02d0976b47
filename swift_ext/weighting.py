"""How each of ms-swift's trainers weighs a step's samples, and what shapes their lengths."""

import dataclasses
import json
from collections.abc import Mapping

from swift_ext.homes import home
from trainfeed.feed import weighting
from trainfeed.feed.weighting import LossArguments
from trainfeed.monitor.facts import video_variables
from trainfeed.reading.library_hooks import ReadingSession
from trainfeed.schedule.balance import Rules

IN_MEGATRON = Rules("nothing", "Megatron-SWIFT's own sampler shares out the rows")
_PAIRED = ("dpo", "orpo", "simpo", "cpo", "rm")
_SHAPE_TOKENS = (
    *("model", "template", "system", "use_chat_template", "agent_template", "task_type", "rlhf_type", "columns"),
    *("max_length", "truncation_strategy", "max_pixels"),
)


def rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> Rules:
    if options.get("rlhf_type"):
        rules = _of_rlhf(options, args)
    elif options["task_type"] == "causal_lm":
        rules = _of_causal_lm(options, args, counts_tokens)
    elif options["task_type"] == "seq_cls" and not options.get("loss_type"):
        rules = weighting.by_batches(args, False)
    else:
        rules = weighting.unknown(f"the loss of task_type {options['task_type']}")
    return dataclasses.replace(rules, pads=not (options.get("padding_free") or options.get("packing")))


def _of_causal_lm(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> Rules:
    """It rescales each batch's mean by that batch's share of the step's tokens."""
    if options.get("loss_type") not in (None, "cross_entropy"):
        return weighting.unknown(f"loss_type {options['loss_type']}")
    own_loss = getattr(template_class(str(options["template"])), "compute_sft_loss", None)
    if own_loss is not getattr(home("template").Template, "compute_sft_loss", None):
        return weighting.unknown(f"the loss of the {options['template']} template")
    if args.label_smoothing_factor or not counts_tokens:
        return weighting.by_batches(args, counts_tokens)
    if getattr(options.get("model_info"), "is_moe_model", False):
        return weighting.by_batches(args, True, "a router's auxiliary loss reads a whole batch")
    return weighting.by_tokens(args)


def _of_rlhf(options: Mapping[str, object], args: LossArguments) -> Rules:
    kind = options["rlhf_type"]
    if kind == "kto":
        return weighting.tied("KTO's estimate of the KL term")
    if kind not in _PAIRED:
        return weighting.unknown(f"rlhf_type {kind}")
    if "bco" in str(options.get("loss_type")):
        return weighting.tied("BCO's running mean")
    return dataclasses.replace(weighting.by_batches(args, False), lockstep=True)  # each pass gathers its metrics


def template_class(name: str) -> type:
    found: type = home("templates").TEMPLATE_MAPPING[name].template_cls
    return found


def lengths_key(options: Mapping[str, object]) -> str:
    tokens_key = ReadingSession.current().tokens_key
    shaping = {name: options.get(name) for name in _SHAPE_TOKENS}
    return json.dumps([shaping, video_variables(), tokens_key], sort_keys=True, default=str)

"""Describes ms-swift's datasets, samplers, trainers and losses to the core."""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler
from transformers import Trainer

from swift_ext import rollouts
from swift_ext.data.preprocessing import event_of
from swift_ext.modules import is_version_3, swift_module, template_class
from swift_ext.video import fit_videos
from trainfeed.balance import loss_rules
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments
from trainfeed.loader.framework import Framework, LossKind, Timed
from trainfeed.loader.loaders import GenerationLoader
from trainfeed.loader.sampler import OrderSpec, ShardingSpec
from trainfeed.monitor.facts import video_variables
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import PredictionFile
from trainfeed.rows.media_columns import UnreadColumn
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import ends_the_run
from trainfeed.rows.samples import Prompt, Samples
from trainfeed.runtime.patching import Patches
from trainfeed.schedule.layout import Layout
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from swift.template import Template

_PAIRED = ("dpo", "orpo", "simpo", "cpo", "rm")
# DPO's losses that are a mean of one term for each pair.
_BY_PAIR = {
    *("sigmoid", "robust", "hinge", "ipo", "exo_pair", "nca_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop"),
}
_SHAPE_TOKENS = (
    *("model", "template", "system", "use_chat_template", "agent_template", "task_type", "rlhf_type", "columns"),
    *("max_length", "truncation_strategy", "max_pixels"),
)


def has_rounds(rlhf_type: object) -> bool:
    """Return whether the trainer generates for several batches at once."""
    return rlhf_type == "grpo" or (rlhf_type == "gkd" and not is_version_3())


class SwiftSamples(Samples):
    """The samples of an ms-swift dataset. It encodes rows itself: the lazy dataset would swap a row that fails."""

    def __init__(self, dataset: Dataset, unread_columns: Sequence[UnreadColumn] = ()) -> None:
        super().__init__(dataset, unread_columns)
        self.packed = hasattr(dataset, "packed_idx")
        self._rows = dataset.dataset if self.packed else dataset
        self._is_lazy = isinstance(self._rows, swift_module("dataset_utils").LazyLLMDataset)

    @property
    def base(self) -> Dataset:
        return self._rows.dataset if self._is_lazy else self._rows

    def members(self, index: int) -> Sequence[int]:
        return self.dataset.packed_idx[index] if self.packed else (index,)

    def fetch(self, position: int) -> Row:
        row = self.base[position]
        return self._rows.encode_func(row, return_length=True) if self._is_lazy else row

    def event_if_skippable(self, row: int | None, error: Exception) -> RowEvent | None:
        if not self._is_lazy or self._rows.strict or ends_the_run(error):
            return None
        return event_of(row, "skipped", error)


class GenerationSamples(Samples):
    """Rows that ms-swift encodes inside its trainer, where a failure ends the run: in GRPO, GKD and prediction."""

    has_labels = False

    def __init__(
        self, dataset: Dataset, template: "Template", options: Mapping[str, Any], unread_columns: Sequence[UnreadColumn]
    ) -> None:
        super().__init__(dataset, unread_columns)
        self._template, self._is_strict = copy.copy(template), bool(options.get("strict"))
        # The trial has a length limit only where the trainer has one. `lmbda` is the share of rounds that generate.
        is_gkd, deletes = options.get("rlhf_type") == "gkd", template.truncation_strategy == "raise"
        share, is_old_gkd = options.get("lmbda", 1) if is_gkd else 1, is_gkd and is_version_3()
        self._keeps_answer = deletes and share < 1 and not is_old_gkd
        limits_prompt = (share or options.get("seq_kd")) and (deletes or not (is_old_gkd or options.get("use_vllm")))
        if not (limits_prompt or self._keeps_answer):
            self._template.max_length = None
        self._template.set_mode("train" if self._keeps_answer else "pt" if is_version_3() else "transformers")

    def fetch(self, position: int) -> Row:
        """Return the row as it is, after a trial of the encoding that the trainer will do."""
        row = Prompt(self.base[position])
        messages = row["messages"]
        if messages[-1]["role"] == "assistant" and not self._keeps_answer:
            messages = messages[:-1]
        row.tokens = len(self._template.encode({**row, "messages": messages})["input_ids"])
        return row

    def event_if_skippable(self, row: int | None, error: Exception) -> RowEvent | None:
        return None if self._is_strict or ends_the_run(error) else event_of(row, "skipped", error)


@dataclass
class SwiftFramework(Framework):
    """Answers the core's questions about an ms-swift run, from the run's arguments."""

    knows_collator = True
    packages = ("transformers", "trl", "swift")
    label_hints: list[str] = field(default_factory=list)
    template: "Template | None" = None  # once the pipeline has made it

    def samples(self, dataset: Dataset) -> Samples:
        columns = getattr(dataset, "column_names", None) or ()
        is_raw = hasattr(dataset, "__len__") and "messages" in columns and "input_ids" not in columns
        kind = self.options.get("rlhf_type")
        generates = kind in ("grpo", "gkd") if kind else self.options.get("predict_with_generate")
        if is_raw and self.template and generates:
            return GenerationSamples(dataset, self.template, self.options, self.unread_columns)
        return SwiftSamples(dataset, self.unread_columns)

    def averages_over_samples(self, trainer: Trainer) -> bool:
        options = self.options
        if kind := options.get("rlhf_type"):
            return kind in ("dpo", "orpo", "simpo", "cpo", "kto", "rm") or (kind == "gkd" and not has_rounds(kind))
        return options.get("task_type") == "seq_cls" and not options.get("loss_type")

    def prediction_file(self, trainer: Trainer) -> PredictionFile | None:
        if not self.options.get("predict_with_generate"):
            return None
        return PredictionFile(Path(trainer.args.output_dir, "predict.jsonl"), "evaluation_loop", appends=True)

    def balance_rules(self, args: LossArguments, counts_tokens: bool) -> BalanceRules:
        return loss_rules_of(self.options, args, counts_tokens)

    def why_no_sharing(self) -> str | None:
        task = self.options.get("task_type")
        if task != "causal_lm" and (task != "seq_cls" or self.options.get("padding_free")):
            return f"it is not known to be exact for task_type {task}{' with padding_free' * (task == 'seq_cls')}"
        return self._why_model_is_unknown()

    def why_no_label_logits(self) -> str | None:
        options = self.options
        if options.get("task_type") != "causal_lm":
            return "this task computes no logits over the vocabulary"
        if options.get("rlhf_type") in ("grpo", "gkd"):
            return "ms-swift chooses this stage's logits itself"
        if options.get("use_logits_to_keep") is False:
            return "use_logits_to_keep is set to false"
        if options.get("padding_free") or options.get("packing"):
            return "ms-swift's use_logits_to_keep does that for padding-free batches"
        if not options.get("rlhf_type") and options.get("loss_type") not in (None, "cross_entropy"):
            return f"it is not known to be exact for loss_type {options['loss_type']}"
        if not options.get("rlhf_type") and _has_own_loss(options):
            return f"it is not known to be exact for the loss of the {options['template']} template"
        return self._why_model_is_unknown()

    def _why_model_is_unknown(self) -> str | None:
        if self.options.get("sequence_parallel_size", 1) != 1:
            return "each sequence is split among the ranks"
        return "it is not known to be exact with unsloth" if self.options.get("tuner_backend") == "unsloth" else None

    def label_method(self, trainer: Trainer) -> str:
        return "forward" if self.options.get("rlhf_type") == "kto" else super().label_method(trainer)

    def why_no_grouping(self, args: Any, settings: Settings) -> str | None:
        options, kind = self.options, self.options.get("rlhf_type")
        if why := super().why_no_grouping(args, settings):
            return why
        if settings.fit_videos:
            return "with fit_videos, ms-swift can give a video another size in each of its rows"
        rules = loss_rules_of(options, args, counts_tokens=True)
        if rules.moves != "samples" and rules.term is None:
            return rules.why
        if args.label_smoothing_factor:
            return "label smoothing takes the mean of a whole pass"
        names = options.get("loss_type") or []
        has_other_loss = not _BY_PAIR.issuperset(names if isinstance(names, list) else [names])
        has_nll = options.get("rpo_alpha") if kind == "dpo" else kind == "orpo" or options.get("cpo_alpha")
        if (kind == "dpo" and has_other_loss) or (kind in _PAIRED and kind != "rm" and has_nll):
            return "a term of this loss is computed over a whole batch, as with rpo_alpha, cpo_alpha or ORPO"
        return None

    def lengths_key(self) -> str:
        shaping = {name: self.options.get(name) for name in _SHAPE_TOKENS}
        tokens_key = ReadingSession.current().tokens_key
        return json.dumps([shaping, video_variables(), tokens_key], sort_keys=True, default=str)

    def why_no_fit(self) -> str | None:
        return fit_videos.why_not(self.options)

    def loss_kind_of(self, trainer: Trainer) -> LossKind:
        kind = self.options.get("rlhf_type")
        if kind == "grpo" or (has_rounds(kind) and not self.options.get("streaming")):
            return "groups"
        is_sft = self.options.get("task_type") == "causal_lm" and not self.options.get("rlhf_type")
        return "tokens" if is_sft else "samples"

    def rollout_methods(self, trainer: Trainer) -> dict[str, str]:
        if has_rounds(kind := self.options.get("rlhf_type")):
            return {"_generate_completions": "generation", "_compute_rewards_per_func": "rewards"}
        return dict.fromkeys(("generate_on_policy_outputs", "_fast_infer") if kind == "gkd" else (), "generation")

    def reward_method(self, trainer: Trainer) -> str | None:
        is_known = self.options.get("rlhf_type") == "grpo" and self.options.get("sequence_parallel_size", 1) == 1
        return "_compute_rewards_per_func" if is_known and rollouts.rewards_in_order(trainer) else None

    def generated_tokens(self, *arguments: Any) -> list[int]:
        return list(map(rollouts.generated_tokens, arguments[0]))

    def follow_loader(self, trainer: Trainer, loader: GenerationLoader, timed: Timed, patches: Patches) -> None:
        rollouts.follow_loader(trainer, loader, timed, patches)

    def sharding_spec(self, loader: DataLoader) -> ShardingSpec | None:
        shard = swift_module("shard")
        if not isinstance(loader, shard.DataLoaderShard):
            return super().sharding_spec(loader)
        if type(loader.batch_sampler) is shard.BatchSamplerShard:
            return swift_sharding(loader.batch_sampler, len(loader.dataset))
        if type(loader.sampler).__name__ == "SequenceParallelSampler":
            return _sequence_parallel_spec(loader.sampler, loader.batch_size, loader.drop_last)
        return None


def swift_sharding(sampler: Sampler, size: int) -> ShardingSpec:
    """Return the sharding spec of ms-swift's `BatchSamplerShard`, for a dataset of `size` samples."""

    def order(order_spec: OrderSpec) -> list[int]:
        shape = order_spec.geometry
        ranks, batch_size = (shape.ranks, shape.batch_size) if shape else (sampler.world_size, sampler.batch_size)
        unsharded = copy.copy(sampler)
        # With all processes in one tensor-parallel group, it yields the batches of all ranks.
        unsharded.tp_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        unsharded.total_samples, unsharded.batch_size = size // ranks * ranks, batch_size * ranks
        unsharded.drop_last = False
        if order_spec.seeds:
            unsharded.curr_seed += (order_spec.seeds.data_seed or 0) - unsharded.base_seed
        indices = [index for batch in unsharded for index in batch]
        # Stock drops the last rows before it shuffles. With them at the end, the others keep stock's order.
        return indices + list(range(len(indices), size))

    layout = Layout(size, sampler.world_size, sampler.batch_size, sampler.drop_last, True)
    return ShardingSpec(layout, sampler.rank, sampler, order)


def _sequence_parallel_spec(sampler: Sampler, batch_size: int, drop_last: bool) -> ShardingSpec:
    size = len(sampler.dataset)

    def order(order_spec: OrderSpec) -> list[int]:
        unsharded = copy.copy(sampler)
        unsharded.rank, unsharded.world_size, unsharded.total_size = 0, 1, size
        return list(unsharded)

    return ShardingSpec(Layout(size, sampler.world_size, batch_size, drop_last, True), sampler.rank, sampler, order)


def loss_rules_of(options: Mapping[str, object], args: LossArguments, counts_tokens: bool) -> BalanceRules:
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
    if _has_own_loss(options):
        return loss_rules.unknown(f"the loss of the {options['template']} template")
    if args.label_smoothing_factor or not counts_tokens:
        return loss_rules.by_batches(args, counts_tokens)
    if getattr(options.get("model_info"), "is_moe_model", False):
        return loss_rules.by_batches(args, True, "a router's auxiliary loss reads a whole batch")
    return loss_rules.by_tokens(args)


def _has_own_loss(options: Mapping[str, object]) -> bool:
    """Return whether the template computes the loss of SFT in a way of its own."""
    own_loss = getattr(template_class(str(options["template"])), "compute_sft_loss", None)
    return own_loss is not getattr(swift_module("template").Template, "compute_sft_loss", None)


def _of_rlhf(options: Mapping[str, object], args: LossArguments) -> BalanceRules:
    kind = options["rlhf_type"]
    if kind == "kto":
        return loss_rules.coupled("KTO's estimate of the KL term")
    if kind not in _PAIRED:
        return loss_rules.unknown(f"rlhf_type {kind}")
    if "bco" in str(options.get("loss_type")):
        return loss_rules.coupled("BCO's running mean")
    return dataclasses.replace(loss_rules.by_batches(args, False), lockstep=True)  # micro-batches gather metrics

"""Defines what trainfeed needs to know about a framework."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch.utils.data import DataLoader, Dataset

from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments, by_the_model
from trainfeed.grouping import grouper
from trainfeed.loader.loaders import GenerationLoader
from trainfeed.loader.sampler import ShardingSpec, accelerate_sharding
from trainfeed.rows.ledger import PredictionFile
from trainfeed.rows.media_columns import UnreadColumn
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.rows.totals import PreprocessingSummary
from trainfeed.runtime.patching import Patches
from trainfeed.schedule.layout import Groups
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from transformers import Trainer

# tokens: a sample's loss can be switched off through its labels. samples: it cannot. groups: GRPO and GKD.
LossKind = Literal["tokens", "samples", "groups"]
Timed = Callable[[str], AbstractContextManager[None]]  # times a block, as the span of that name
_TRL_MEANS = {"DPOTrainer", "KTOTrainer", "CPOTrainer", "ORPOTrainer", "RewardTrainer"}


@dataclass
class Framework:
    """A framework's datasets, loaders and losses. Adapters subclass it; the defaults suit a plain `Trainer`."""

    name: str = "transformers"
    loss_kind: LossKind | None = None
    unset: Collection[str] = ()  # the loader arguments that the user left to the framework
    options: Mapping[str, object] = field(default_factory=dict)  # its own arguments, beside the trainer's
    provenance: Provenance = field(default_factory=Provenance)
    unread_columns: list[UnreadColumn] = field(default_factory=list)  # columns of media that the framework ignores
    media_tokens: Mapping[str, int] = field(default_factory=dict)  # the ids of "video", "image" and "audio", if known
    knows_collator: ClassVar[bool] = False  # a script's own may do anything with pixels
    packages: ClassVar[tuple[str, ...]] = ("transformers",)  # those whose losses `balance_rules` speaks for
    samples_class: ClassVar[type[Samples]] = Samples

    def samples(self, dataset: Dataset) -> Samples:
        """Return the view through which the collator reads a dataset."""
        return self.samples_class(dataset)

    def summarize(self, dataset: Dataset | None, training: bool) -> PreprocessingSummary | None:
        """Return what preprocessing did to a dataset's rows. None for a stream, or if the framework did not make it."""
        if not hasattr(dataset, "__len__") or not self.provenance.knows(rows := self.samples(dataset).base):
            return None
        return self.provenance.summarize(self.provenance.row_ids_of(rows, training))

    def prediction_file(self, trainer: "Trainer") -> PredictionFile | None:
        """Return the file in which this trainer writes its predictions, if it has one."""
        return None

    def averages_over_samples(self, trainer: "Trainer") -> bool:
        """Return whether a batch's loss is a mean over its rows or pairs, so that batches may differ in size."""
        from transformers import Trainer

        has_own_loss = type(trainer).compute_loss is not Trainer.compute_loss or trainer.compute_loss_func
        is_classifier = type(trainer.model).__name__.endswith("ForSequenceClassification")
        return bool(_trl_classes(trainer) & _TRL_MEANS) or (is_classifier and not has_own_loss)

    def describe_media(self, row_ids: SampleRowIds, dataset: Dataset) -> list[str]:
        """Return the plan's lines about media. A script's own collator may read any column, so it may get none."""
        samples = self.samples(dataset)
        return samples.describe_media(row_ids) if samples.has_media or self.options else []

    def sharding_spec(self, loader: DataLoader) -> ShardingSpec | None:
        """Return how the loader shards rows among the ranks, or None if we cannot tell."""
        return accelerate_sharding(loader)

    def groups_of(self, trainer: "Trainer", training: bool, sharding_spec: ShardingSpec) -> Groups | None:
        """Return the rounds of a loader whose rows the trainer generates from, or None if they are not known."""
        sampler, layout = sharding_spec.sampler, sharding_spec.layout
        if not training:
            return Groups(layout.samples, 1)  # each batch is a round of its own
        if not hasattr(sampler, "mini_repeat_count"):  # TRL's RepeatSampler
            return None
        iterations = getattr(trainer, "num_iterations", 1)
        passes = sampler.repeat_count // iterations
        copies = passes // trainer.args.steps_per_generation
        return Groups(sampler.num_samples, sampler.batch_size, sampler.mini_repeat_count, passes, iterations, copies)

    def rollout_methods(self, trainer: "Trainer") -> dict[str, str]:
        """Return the methods in which a trainer may generate or compute rewards, with the name of each one's span."""
        names = {"_generate": "generation", "_calculate_rewards": "rewards"}
        return names if self.loss_kind_of(trainer) == "groups" else {}

    def reward_method(self, trainer: "Trainer") -> str | None:
        """Return the method that gives the rewards of the generations in the loader's order, if there is one."""
        return "_calculate_rewards" if hasattr(trainer, "_calculate_rewards") else None

    def generated_tokens(self, *arguments: Any) -> list[int]:
        """Return the length of each of this rank's generations, given the arguments of `reward_method`."""
        return [len(ids) for ids in arguments[-1]]

    def follow_loader(self, trainer: "Trainer", loader: GenerationLoader, timed: Timed, patches: Patches) -> None:
        """Make a generating trainer take all its rows from this loader, for as long as `patches` last."""

    def balance_rules(self, args: LossArguments, counts_tokens: bool) -> BalanceRules:
        """Return what may move within a step. With `counts_tokens`, the loss is given the step's token count."""
        return by_the_model(args, counts_tokens)

    def why_no_sharing(self) -> str | None:
        """Return why the framework's own arguments rule out `share_prefix`, or None."""
        return None

    def why_no_label_logits(self) -> str | None:
        """Return why the framework's own arguments rule out `label_logits`, or None."""
        return "a script may read any logit"

    def label_method(self, trainer: "Trainer") -> str:
        """Return the trainer's method that takes the model and a batch, and compares the logits with the labels."""
        return "concatenated_forward" if hasattr(trainer, "concatenated_forward") else "compute_loss"

    def why_no_grouping(self, args: object, settings: Settings) -> str | None:
        """Return why the arguments rule `group_by_video` out, or None. It needs neither the model nor the data."""
        options = {**vars(args), **self.options}
        if options.get("streaming"):
            return grouper.STREAMED
        if options.get("packing"):
            return "a pack holds rows of different videos"
        if why := "it is set to false" if settings.share_prefix is False else self.why_no_sharing():
            return grouper.NOT_SHARED.format(why)
        if options.get("group_by_length") or options.get("train_sampling_strategy") == "group_by_length":
            return "group_by_length chooses the order too"
        if options.get("neftune_noise_alpha"):
            return "NEFTune scales its noise by a batch's length"
        return None

    def lengths_key(self) -> str | None:
        """Return a key for all that shapes the tokens of a lazily encoded sample, or None if that is not known."""
        return None

    def why_no_fit(self) -> str | None:
        """Return why `fit_videos` cannot apply to this run, or None if it can."""
        return "this script makes its tokens itself"

    def can_fit_videos(self, settings: Settings) -> bool:
        """Return whether a message may advise `fit_videos`."""
        return settings.video is not None and not self.why_no_fit()

    def loss_kind_of(self, trainer: "Trainer") -> LossKind:
        """Return the kind of loss that this trainer has, which decides how fillers are kept out of it."""
        if self.loss_kind:
            return self.loss_kind
        if hasattr(trainer, "num_generations"):
            return "groups"
        from_trl = _trl_classes(trainer)
        only_sft = not from_trl or ("SFTTrainer" in from_trl and "GKDTrainer" not in from_trl)
        can_generate = hasattr(trainer.model, "can_generate") and trainer.model.can_generate()
        return "tokens" if only_sft and can_generate else "samples"


def _trl_classes(trainer: "Trainer") -> set[str]:
    return {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}

"""Everything that trainfeed changes in LLaMA-Factory."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.utils.data import Dataset

from llamafactory_ext import families, loss_rules
from llamafactory_ext.data import converting, fit_videos
from llamafactory_ext.data.dataset_hooks import LlamaFactoryDatasetHooks
from llamafactory_ext.data.packs import LlamaFactorySamples
from llamafactory_ext.video import av_facade, fitted_reading, media_hooks, segment_hooks
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments
from trainfeed.loader import autosize
from trainfeed.loader.framework import Framework
from trainfeed.reading import own_readers
from trainfeed.rows.accounting.predictions import PredictionFile
from trainfeed.rows.columns.unread import UnreadColumn
from trainfeed.rows.data_files import named_if_unreadable
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.samples import Samples
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.settings import Settings
from trainfeed.trainer import patch_embedding
from trainfeed.trainer.attachment import FrameworkSession

if TYPE_CHECKING:
    from llamafactory.data.parser import DatasetAttr
    from llamafactory.hparams import DataArguments, FinetuningArguments, ModelArguments
    from transformers import Trainer

NAME = "LLaMA-Factory"


@dataclass
class LlamaFactory(Framework):
    knows_collator = True
    packages = ("transformers", "trl", "llamafactory")
    samples_class = LlamaFactorySamples
    unread_columns: list[UnreadColumn] = field(default_factory=list)

    def samples(self, dataset: Dataset) -> Samples:
        return LlamaFactorySamples(dataset, self.unread_columns)

    def averages_over_samples(self, trainer: "Trainer") -> bool:
        return self.options["stage"] in ("dpo", "kto", "rm")

    def prediction_file(self, trainer: "Trainer") -> PredictionFile | None:
        path = Path(trainer.args.output_dir, "generated_predictions.jsonl")
        return PredictionFile(path, "save_predictions", appends=False) if hasattr(trainer, "save_predictions") else None

    def balance_rules(self, args: LossArguments, counts_tokens: bool) -> BalanceRules:
        return loss_rules.rules_of(self.options, args, counts_tokens)

    def why_no_fit(self) -> str | None:
        if self.options["stage"] == "pt":
            return "pre-training reads no video"
        return fit_videos.why_not(str(self.options["template"]))


class LlamaFactorySession(FrameworkSession):
    datasets: LlamaFactoryDatasetHooks  # in the main process

    def install(self) -> None:
        super().install()
        plugins, patches = packages.module("llamafactory.data.mm_plugin"), self.patches
        collator = packages.module("llamafactory.data.collator").MultiModalDataCollatorForSeq2Seq
        patches.wrap(collator, "__call__", functools.partial(_collate, self))  # first, so that it sees lists of frames
        media_hooks.install(self)
        families.install(patches)
        if self.reader:
            patches.replace(plugins, "av", av_facade.facade(self.reader))
            mixin = packages.require(plugins, "MMPluginMixin")
            patches.wrap(mixin, "_get_video_sample_indices", av_facade.choose_frames)
            segment_hooks.install(patches, self.reader)
        if self.settings.fit_videos:
            fitted_reading.install(patches)


def switch_on(
    settings: Settings,
    given: Mapping[str, object] | Sequence[str],
    model: "ModelArguments",
    data: "DataArguments",
    training: object,
    finetuning: "FinetuningArguments",
    *_: object,
) -> None:
    """In the main process. `given` is the config or command line, and the rest are its parsed groups."""
    session = LlamaFactorySession(settings).open()
    session.archived.root = data.media_dir or ""
    session.framework = framework = LlamaFactory(
        NAME,
        "tokens" if finetuning.stage in ("pt", "sft") else "samples",
        [name for name in (autosize.WORKERS, autosize.PREFETCH) if name not in _names_in(given)],
        {**vars(model), **vars(data), **vars(finetuning)},
    )
    if settings.fit_videos and (because := framework.why_no_fit()):
        settings.refuse(["fit_videos"], because)
    session.datasets = LlamaFactoryDatasetHooks(session, framework, has_ledger=finetuning.stage != "ppo")
    session.datasets.install()
    if finetuning.stage != "pt":  # it reads neither turns nor media
        converting.install(session.patches, framework.unread_columns)
    data_loader = packages.module("llamafactory.data.loader")
    session.patches.wrap(data_loader, "_load_single_dataset", functools.partial(_load_by_name, data))
    loader = packages.module("llamafactory.model.loader")
    session.patches.wrap(loader, "patch_model", functools.partial(_mend_patch_embedding, session))
    session.patches.wrap_everywhere(loader, "load_model", session.timing("model_load"))
    session.announce(f"{NAME} {packages.version_of('llamafactory')}")
    if finetuning.stage == "ppo":  # known to have its own loop, so the user need not wait for the model to load
        session.tell_of_own_loop("PPO")
        session.patches.wrap_everywhere(data_loader, "get_dataset", functools.partial(_tell_of_bad_rows, session))
    else:
        session.attach_to_every_trainer()


def _collate(session: LlamaFactorySession, original: Original, collator: object, /, features: list[Row]) -> object:
    with own_readers.noticing(session, [video for feature in features for video in feature.get("videos") or ()]):
        return original(collator, features)


def _load_by_name(
    data: "DataArguments", original: Original, /, attr: "DatasetAttr", *args: object, **kwargs: object
) -> object:
    """It refuses an extension, or a file with no rows, without saying which dataset it means."""
    name = os.path.join(data.dataset_dir, attr.dataset_name) if attr.load_from == "file" else attr.dataset_name
    with named_if_unreadable(name):
        return original(attr, *args, **kwargs)


def _tell_of_bad_rows(session: LlamaFactorySession, original: Original, /, *args: object, **kwargs: object) -> object:
    module = original(*args, **kwargs)
    session.tell_of_bad_rows()
    return module


def _names_in(given: Mapping[str, object] | Sequence[str]) -> list[str]:
    if isinstance(given, Mapping):
        return list(given)
    return [word.lstrip("-").partition("=")[0].replace("-", "_") for word in given]


def _mend_patch_embedding(
    session: LlamaFactorySession, original: Original, /, model: torch.nn.Module, *args: object, **kwargs: object
) -> object:
    """Here, because on torch 2.9 the loader goes on to refuse any model that has a Conv3d."""
    result = original(model, *args, **kwargs)
    patch_embedding.apply(session.patches, model, session.settings.linear_patch_embedding)
    return result

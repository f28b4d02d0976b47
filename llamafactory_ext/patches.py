"""Applies trainfeed's patches to LLaMA-Factory. This table lists all of them.

Where an attribute has several numbered rows, 1 is the outermost wrap: it is called first, and returns last. A wrap that
is applied later lies further out. [R] needs our reader (`video_backend` is not "stock"). [T] is temporary: it lasts for
one call. The patches that both adapters share are in `trainfeed.reading.session` and `trainfeed.trainer.attachment`.

  Foreign attribute                         Our module                 Why, and for which versions

Arguments and launch. These last as long as the process, except the [T]:
  hparams.parser._parse_args                key                        Take the `trainfeed` key, and switch on
  hparams.parser.read_args, and its copies  key                        Keep the settings under `trainfeed=true`
  sys.argv                                  key, commands.preflight    [T] Give `read_args` another command line
  HfArgumentParser.parse_dict               key                        Refuse the key (v1 only)
  subprocess.run                            __main__                   Make torchrun start `-m llamafactory_ext`

Loading data, in the main process. `loader` is `llamafactory.data.loader`:
  loader.get_dataset                        1 patches                  Report bad rows (PPO only)
                                            2 patches                  Time it (`Session.timing`)
                                            3 data.dataset_hooks       Check `tokenized_path` and the bad-row limit
                                            4 families.pack_positions  Refuse neat packs of Qwen Omni (0.9.5 only)
  loader._load_single_dataset               1 patches                  Name the dataset in errors
                                            2 data.dataset_hooks       Remember its video column
  Dataset.to_iterable_dataset               data.dataset_hooks         [T] Make at least one shard
  loader.load_dataset                       data.dataset_hooks         Add row ids; replace video bytes with text
  loader.align_dataset                      1 data.converting          Find unread columns (not in pre-training)
                                            2 data.dataset_hooks       Keep the row ids
  converter.get_dataset_converter           1 data.dataset_hooks       [T] Keep a stream's row ids
                                            2 data.converting          [T] Record why a row is unusable
  loader.merge_dataset                      data.converting            Join paths and frame lists (not in pre-training)
  loader._get_preprocessed_dataset          data.dataset_hooks         Tokenize through our row map
  loader._get_dataset_processor             data.dataset_hooks         [T] Return that row map
  processor._encode_data_example            data.tokenizing            [T] See cuts; fit videos; follow packed rows
  The processor's logger, `disabled`        data.tokenizing            [T] Do not repeat a warning for each row
  DatasetDict.save_to_disk                  data.tokenized_path        Store the packs' rows separately
  loader.load_from_disk                     data.tokenized_path        Load them again
  The converter's logger, `filters`         video.media_hooks          Do not print signed URLs
                                            video.segment_hooks        [R] Do not call segments missing

Media, in loader workers too. These are in `llamafactory.data.mm_plugin`:
  av                                        video.av_facade            [R] Decode with our reader
  MMPluginMixin._get_video_sample_indices   video.av_facade            [R] Learn which frames to decode
  MMPluginMixin._regularize_images          video.media_hooks          Retry, read archives, name the bad image
  MMPluginMixin._regularize_audios          1 video.segment_hooks      [R] Cut audio to its span
                                            2 video.media_hooks        Retry, read archives, name the bad audio
  MMPluginMixin._validate_messages          1 video.segment_hooks      [R] Give audio its video's span
                                            2 video.media_hooks        Say which tags do not match
  Each plugin's _regularize_videos          1 video.fitted_reading     Read the fitted shape (Qwen-VL, `fit_videos`)
                                            2 video.segment_hooks      [R] Set the rate of frame folders
                                            3 video.media_hooks        Name the missing frame
  _get_qwen_video_stream_metadata           video.segment_hooks        [R] Set the rate of frame folders (0.9.5+)
  _get_qwen_video_grid_metadata             video.fitted_reading       Count the fitted shape (`fit_videos`, 0.9.5+)
  Qwen2OmniPlugin.process_messages          1 families.omni            [R] Order Qwen3-Omni's tokens by time
                                            2 video.segment_hooks      [R] Pair each audio with its video
  Qwen2OmniPlugin._get_mm_inputs            families.omni              [R] Keep all audio; [T] keep the result
  InternVLPlugin.get_mm_inputs              families.internvl          Put the pixels in token order
  GLM4VPlugin._get_mm_inputs                families.video_processors  Call the processor as transformers 4.57+ needs
  GLM4VPlugin._regularize_videos            families.video_processors  [T] Keep the frame positions
  GLM-4V's video_processor.preprocess       families.video_processors  [T] Return the timestamps
  process_messages of three plugins         families.several_videos    Give each video its own tokens (see `PLUGINS`)

Collators. `Collator` is `MultiModalDataCollatorForSeq2Seq`:
  Collator.__call__                         1 families.kto             [T] Keep the KL sequences' inputs
                                            2 families.omni            [R] Keep positions exact; refuse old tokens
                                            3 families.pack_positions  Pad the positions to the tokens' length
                                            4 video.media_hooks        Remove our column; restore lists of frames
                                            5 patches                  Notice if another reader opens a video
  _compute_rope_position_ids_with_packing   families.pack_positions    Cover a pack's padding (0.9.5+)
  KTODataCollatorWithPadding.__call__       families.kto               Add the KL sequences' positions

Models, trainers and checkpoints:
  model.loader.load_tokenizer               resume                     Choose the checkpoint before anything loads
  hparams.parser.get_last_checkpoint        resume                     Skip incomplete checkpoints
  model.loader.load_model                   patches                    Time it (`Session.timing`)
  model.loader.patch_model                  patches                    Apply `linear_patch_embedding`
  model.patcher.prepare_valuehead_model     families.reward_models     Set Qwen Omni's `hidden_size`
  PairwiseTrainer._save                     families.reward_models     Save tied weights
  CustomKTOTrainer.forward                  families.kto               Pass the videos to the model
  BaseVideoProcessor.__call__               families.video_processors  Drop `images=None`; join unequal videos
  Qwen3_5[Moe]GatedDeltaNet.forward         families.linear_attention  Keep a pack's rows apart
  Its chunk_gated_delta_rule                families.linear_attention  [T] Start a new state for each row

Only in commands. These lie outside the wraps above:
  loader._get_preprocessed_dataset          commands.show              [T] Skip tokenizing
                                            verify_run                 Keep the rows (first run)
  loader.get_dataset                        verify_run                 Replay those rows (reference run)
"""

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
    """Describes LLaMA-Factory's datasets, losses and prediction file to the core."""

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
    """A session with the patches that loader workers need too."""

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
    """Open the session in the main process. `given` is the config or command line; the rest are its parsed groups."""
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
    session.patches.wrap(loader, "patch_model", functools.partial(_replace_patch_embedding, session))
    session.patches.wrap_everywhere(loader, "load_model", session.timing("model_load"))
    session.announce(f"{NAME} {packages.version_of('llamafactory')}")
    if finetuning.stage == "ppo":  # known to have its own loop, so the user need not wait for the model to load
        session.tell_of_own_loop("PPO")
        session.patches.wrap_everywhere(data_loader, "get_dataset", functools.partial(_report_bad_rows, session))
    else:
        session.attach_to_every_trainer()


def _collate(session: LlamaFactorySession, original: Original, collator: object, /, features: list[Row]) -> object:
    with session.checking_reader([video for feature in features for video in feature.get("videos") or ()]):
        return original(collator, features)


def _load_by_name(
    data: "DataArguments", original: Original, /, attr: "DatasetAttr", *args: object, **kwargs: object
) -> object:
    """Name the dataset in load errors. LLaMA-Factory refuses an extension, or an empty file, without naming it."""
    name = os.path.join(data.dataset_dir, attr.dataset_name) if attr.load_from == "file" else attr.dataset_name
    with named_if_unreadable(name):
        return original(attr, *args, **kwargs)


def _report_bad_rows(session: LlamaFactorySession, original: Original, /, *args: object, **kwargs: object) -> object:
    module = original(*args, **kwargs)
    session.tell_of_bad_rows()
    return module


def _names_in(given: Mapping[str, object] | Sequence[str]) -> list[str]:
    if isinstance(given, Mapping):
        return list(given)
    return [word.lstrip("-").partition("=")[0].replace("-", "_") for word in given]


def _replace_patch_embedding(
    session: LlamaFactorySession, original: Original, /, model: torch.nn.Module, *args: object, **kwargs: object
) -> object:
    """Replace the patch embedding right here: on torch 2.9, the loader next refuses any model that has a Conv3d."""
    result = original(model, *args, **kwargs)
    patch_embedding.apply(session.patches, model, session.settings.linear_patch_embedding)
    return result

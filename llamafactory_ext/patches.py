"""The table of what we patch in LLaMA-Factory: first what workers need too, then what only the main process does.

Each function is wrapped once. A call enters its steps from left to right, and returns through them in reverse. A
comment names the versions where a patch is not for all of them. Both adapters also get the patches that are listed in
`trainfeed.reading.session` and `trainfeed.trainer.patches`. These short ones are made where they are needed:

    parser._parse_args, read_args        key                  Take the `trainfeed` key (whole process)
    HfArgumentParser.parse_dict          key                  Refuse the key in LLaMA-Factory v1 (whole process)
    tuner.load_model                     key                  Give an export its trainfeed_video.json (whole process)
    The launcher's subprocess.run        __main__             Make torchrun start `-m llamafactory_ext`
    Dataset.to_iterable_dataset          data.dataset_hooks   Make at least one shard
    converter.get_dataset_converter      data.dataset_hooks   Keep a stream's row ids; record why a row is unusable
    loader._get_dataset_processor        data.dataset_hooks   Return our row map
    processor._encode_data_example       data.tokenizing      See cuts; fit videos; follow packed rows
    A copy of the plugin, for one prompt inference            Fit its videos; keep their seconds exact
    _regularize_videos, vLLM's generate  vllm_inputs          Give vLLM the times of the frames
"""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamafactory_ext import inference, stages, vllm_inputs
from llamafactory_ext.data import converting, packs, tokenized_path
from llamafactory_ext.data.dataset_hooks import LlamaFactoryDatasetHooks
from llamafactory_ext.framework import LlamaFactory
from llamafactory_ext.video import av_facade, families, fit_videos, media_hooks
from trainfeed.checkpoint import atomic
from trainfeed.inference import limits
from trainfeed.inference.as_trained import AsTrained, as_trained
from trainfeed.loader import autosize
from trainfeed.reading import hf_hooks
from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original
from trainfeed.settings import Settings
from trainfeed.trainer import patch_embedding
from trainfeed.trainer.attachment import FrameworkSession

if TYPE_CHECKING:
    from transformers import TrainingArguments

NAME = limits.LLAMAFACTORY
_WITH_MROPE = {
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "glm4v": "Glm4v",
    "glm4v_moe": "Glm4vMoe",
    "glm46v": "Glm46V",
}


class LlamaFactorySession(FrameworkSession):
    """A session that patches LLaMA-Factory."""

    datasets: LlamaFactoryDatasetHooks  # in the main process
    _has_chosen_checkpoint = False

    def install(self) -> None:
        super().install()
        self._patch_plugins()
        self._patch_collators_and_models()

    def _patch_plugins(self) -> None:
        plugins, reader, wrap = packages.module("llamafactory.data.mm_plugin"), self.reader, self.patches.wrap
        mixin, qwen = packages.require(plugins, "MMPluginMixin"), packages.require(plugins, "Qwen2VLPlugin")
        omni, fits, has_reader = packages.require(plugins, "Qwen2OmniPlugin"), self.settings.fit_videos, bool(reader)
        if reader:
            self.patches.replace(plugins, "av", av_facade.facade(reader))  # decode with our reader
            wrap(mixin, "_get_video_sample_indices", av_facade.choose_frames)  # learn which frames to decode
            # Order Qwen3-Omni's tokens by time; pair each audio with its video.
            wrap(omni, "process_messages", families.interleave_by_time, partial(media_hooks.pair_tracks, reader))
            wrap(omni, "_get_mm_inputs", families.keep_all_audio)
            hf_hooks.install_omni(self.patches)
        # Retry, read archives and name the bad file.
        wrap(mixin, "_regularize_images", partial(media_hooks.read_images, self))
        wrap(mixin, "_regularize_audios", partial(media_hooks.read_audios, self))
        # Give audio its video's span; say which tags do not match.
        wrap(mixin, "_validate_messages", has_reader and media_hooks.pair_audios, media_hooks.count_tags)
        for plugin in [plugin for plugin in vars(plugins).values() if isinstance(plugin, type)]:
            if "_regularize_videos" in vars(plugin):  # read the fitted shape; find frames, and set a folder's rate
                read_fitted = fits and plugin is qwen and fit_videos.read_fitted
                wrap(plugin, "_regularize_videos", read_fitted, partial(media_hooks.read_videos, self))
            if "_get_qwen_video_stream_metadata" in vars(plugin):  # from 0.9.5
                wrap(plugin, "_get_qwen_video_stream_metadata", has_reader and media_hooks.count_at_its_rate)
            if plugin.__name__ in ("Qwen3VLPlugin", "GLM4VPlugin", "LlavaNextVideoPlugin"):
                wrap(plugin, "process_messages", families.expand_each_video)
        if hasattr(qwen, fit_videos.COUNTS_TOKENS):  # from 0.9.5
            wrap(qwen, fit_videos.COUNTS_TOKENS, fits and fit_videos.count_fitted)
        wrap(packages.require(plugins, "InternVLPlugin"), "get_mm_inputs", families.internvl_in_token_order)
        if hasattr(plugins, "GLM4VPlugin"):  # call its processor as transformers needs from 4.57
            wrap(plugins.GLM4VPlugin, "_get_mm_inputs", families.glm4v_inputs)
        converter = packages.module("llamafactory.data.converter").DatasetConverter
        wrap(converter, "_find_medias", partial(media_hooks.find_media, self))  # no false warning, and no URL's secret

    def _patch_collators_and_models(self) -> None:
        wrap, later = self.patches.wrap, self.patches.wrap_on_import
        collators = packages.module("llamafactory.data.collator")
        collator, omni = collators.MultiModalDataCollatorForSeq2Seq, bool(self.reader) and families.collate_omni
        wrap(collator, "__call__", omni, packs.pad_positions, partial(media_hooks.collate, self))
        if hasattr(collator, "_compute_rope_position_ids_with_packing"):  # from 0.9.5
            wrap(collator, "_compute_rope_position_ids_with_packing", packs.cover_the_padding)
        wrap(collators.KTODataCollatorWithPadding, "__call__", stages.collate_kto)  # keep the KL sequences' positions
        later("llamafactory.train.kto.trainer", "CustomKTOTrainer.forward", stages.forward_kto)  # pass the videos on
        wrap(packages.module("llamafactory.model.patcher"), "prepare_valuehead_model", stages.set_hidden_size)
        later("llamafactory.train.rm.trainer", "PairwiseTrainer._save", stages.save_tied_weights)
        # Drop `images=None`, and join videos of different lengths.
        later("transformers.video_processing_utils", "BaseVideoProcessor.__call__", families.call_video_processor)
        for family, prefix in (("qwen3_5", "Qwen3_5"), ("qwen3_5_moe", "Qwen3_5Moe")):
            module = f"transformers.models.{family}.modeling_{family}"
            later(module, f"{prefix}GatedDeltaNet.forward", packs.keep_rows_apart)
        for family, prefix in _WITH_MROPE.items():  # transformers 5
            module = f"transformers.models.{family}.modeling_{family}"
            method = f"{prefix}ForConditionalGeneration._prepare_position_ids_for_generation"
            later(module, method, inference.generation_positions, is_optional=True)
            later(module, f"{prefix}Model.compute_3d_position_ids", inference.forward_positions, is_optional=True)
        later("llamafactory.train.sft.trainer", "CustomSeq2SeqTrainer.prediction_step", inference.drop_metadata)

    def patch_chat(self, data_args: object, serves: bool) -> None:
        """Patch the engine of `chat`, `webchat` and `api`, and the server's requests."""
        later, encode = self.patches.wrap_on_import, partial(inference.encode_prompt, self, data_args, serves)
        later("llamafactory.chat.hf_engine", "HuggingfaceEngine._process_args", encode)
        later("llamafactory.api.chat", "_process_request", inference.pin_paths)
        self.patches.wrap(packages.module("llamafactory.model.loader"), "patch_model", self._replace_patch_embedding)

    def announce_as_trained(self, trained: AsTrained | None) -> None:
        """Print that trainfeed is on. At inference, also set training's variables and say how video is read."""
        self.announce(f"{NAME} {packages.version_of('llamafactory')}")
        if trained:
            for name in filter(str.isupper, trained.limits):
                self.patches.register(os.environ, name, str(trained.limits[name]))
            console.say(*trained.lines)

    def patch_main_process(self, args: "TrainingArguments") -> None:
        """Patch the loading of the data and the model, and the choice of the checkpoint."""
        data, model = packages.module("llamafactory.data.loader"), packages.module("llamafactory.model.loader")
        datasets, wrap, everywhere = self.datasets, self.patches.wrap, self.patches.wrap_everywhere
        # Print PPO's bad rows; time it; check a `tokenized_path` and the limit on bad rows.
        report = not datasets.has_ledger and self._report_bad_rows
        everywhere(data, "get_dataset", report, self.timing("dataset_map"), datasets.get_dataset)
        # Give each row an id, and follow it through each stage.
        wrap(data, "_load_single_dataset", datasets.load_single)
        wrap(data, "load_dataset", datasets.load)
        wrap(data, "align_dataset", datasets.align)
        wrap(data, "merge_dataset", self.framework.options["stage"] != "pt" and converting.merge_datasets)
        wrap(data, "_get_preprocessed_dataset", datasets.tokenize)
        # Store which rows each pack holds.
        wrap(data.DatasetDict, "save_to_disk", tokenized_path.save)
        wrap(data, "load_from_disk", tokenized_path.load)
        # Resume only from a complete checkpoint. Each stage calls `load_tokenizer` before it loads the rest.
        wrap(packages.module("llamafactory.hparams.parser"), "get_last_checkpoint", partial(self._last_complete, args))
        everywhere(model, "load_tokenizer", partial(self._choose_checkpoint, args))
        everywhere(model, "load_model", self.timing("model_load"))
        wrap(model, "patch_model", self._replace_patch_embedding)

    def _report_bad_rows(self, original: Original, /, *args: object, **kwargs: object) -> object:
        module = original(*args, **kwargs)
        self.print_bad_rows()
        return module

    def _last_complete(self, args: "TrainingArguments", _: Original, folder: str, /) -> str | None:
        complete = atomic.choose(Path(folder), self.ranks_so_far(args))
        return str(complete) if complete else None

    def _choose_checkpoint(self, args: "TrainingArguments", original: Original, /, *given: Any, **named: Any) -> object:
        if args.do_train and not self._has_chosen_checkpoint:
            self._has_chosen_checkpoint = True
            self.before_model_loads(args)
        return original(*given, **named)

    def _replace_patch_embedding(self, original: Original, /, model: Any, *args: object, **kwargs: object) -> object:
        """Replace the patch embedding right here: on torch 2.9, the loader next refuses any model that has a Conv3d."""
        result = original(model, *args, **kwargs)
        patch_embedding.apply(self.patches, model, self.settings.linear_patch_embedding)
        return result


def _names_in(given: Mapping[str, object] | Sequence[str]) -> list[str]:
    return [word.lstrip("-").partition("=")[0].replace("-", "_") for word in given]


def _as_trained(settings: Settings, names: list[str], model: Any, data: Any, serves: bool = False) -> AsTrained:
    """Give the arguments the limits of training, except those that the user has named."""
    own = {name: value for name, value in {**vars(model), **vars(data)}.items() if name in names}
    why_no_fit = fit_videos.why_not(data.template)
    if model.infer_backend != "huggingface":
        why_no_fit = "only infer_backend: huggingface counts a prompt's tokens itself"
    trained = as_trained(inference.find_record(model), settings, NAME, limits.in_force(NAME, own), serves, why_no_fit)
    for group in (model, data):
        vars(group).update({name: value for name, value in trained.limits.items() if hasattr(group, name)})
    return trained


def switch_on_for_chat(settings: Settings, given: Mapping[str, object] | Sequence[str], model: Any, data: Any) -> None:
    """Open the session of a `ChatModel`."""
    serves = "llamafactory.api.app" in sys.modules
    trained = _as_trained(settings, _names_in(given), model, data, serves)
    session = LlamaFactorySession(trained.settings).open()
    session.archived.root = data.media_dir or ""
    session.patch_chat(data, serves)
    vllm_inputs.install(session, trained.limits)
    session.announce_as_trained(trained)


def switch_on(settings: Settings, given: Mapping[str, object] | Sequence[str], *groups: Any) -> None:
    """Open the session in the main process. `given` is the config or command line, and `groups` its parsed parts."""
    model, data, training, finetuning, *_ = groups
    names, trained = _names_in(given), None
    if not training.do_train and (training.do_predict or training.do_eval):
        trained = _as_trained(settings, names, model, data)
        settings = trained.settings
        if training.do_predict and data.streaming and not data.dataset:
            data.streaming = False
            trained.lines.append("The rows are not streamed, so that each gets its own line of predictions.")
    session = LlamaFactorySession(settings).open()
    session.archived.root = data.media_dir or ""
    unset = [name for name in (autosize.WORKERS, autosize.PREFETCH) if name not in names]
    options = {**vars(model), **vars(data), **vars(finetuning)}
    framework = LlamaFactory(NAME, "tokens" if finetuning.stage in ("pt", "sft") else "samples", unset, options)
    if settings.fit_videos and (because := framework.why_no_fit()):
        settings.refuse(["fit_videos"], because)
    session.framework, session.datasets = framework, LlamaFactoryDatasetHooks(session, framework)
    callbacks = packages.module("llamafactory.train.callbacks")
    session.late_writers = (callbacks.FixValueHeadModelCallback, callbacks.SaveProcessorCallback)
    session.patch_main_process(training)
    session.announce_as_trained(trained)
    if finetuning.stage == "ppo":  # known to have its own loop, so the user need not wait for the model to load
        session.report_own_loop("PPO")
    else:
        session.attach_to_every_trainer()

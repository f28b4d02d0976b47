"""The table of what we patch in ms-swift: first what workers need too, then what only the main process does.

Each function is wrapped once. A call enters its steps from left to right, and returns through them in reverse. A
comment names the versions where a patch is not for all of them. Both adapters also get the patches that are listed in
`trainfeed.reading.session` and `trainfeed.trainer.patches`. These short ones are made where they are needed:

    BaseArguments._init_model_kwargs       register              Read the settings, and switch on (whole process)
    SwiftPipeline._compat_dsw_gradio, main register              The same for inference and exports (`inference.start`)
    RowPreprocessor.batched_preprocess     data.dataset_hooks    Run our row map
    decord, av.open, vision.load_file      video.decode_helpers  Give a decode helper a fake video
    DDP's find_unused_parameters           mixed_rows            Let a batch of text skip the vision tower
    GRPO's resampling, splits and gathers  rollouts              Use only rows that we have read; leave fillers out
    Five methods of a Megatron trainer     megatron.loop         Drive the lifecycle (see `MegatronRun.watch`)
"""

import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from swift_ext import mixed_rows, rollouts, vllm_inputs
from swift_ext.data import columns, preprocessing
from swift_ext.data.dataset_hooks import SwiftDatasetHooks
from swift_ext.framework import SwiftFramework
from swift_ext.megatron import loop as megatron
from swift_ext.modules import is_version_3, swift_module
from swift_ext.video import audio_hooks, decode_helpers, families, fit_videos, video_hooks
from trainfeed.checkpoint import atomic
from trainfeed.errors import Stopped, TrainfeedError
from trainfeed.loader import autosize
from trainfeed.loader.collator import find_bad_rows
from trainfeed.prefix.model_hooks import ModelHooks
from trainfeed.reading import hf_hooks
from trainfeed.rows.ledger import stop_if_too_many_are_bad
from trainfeed.rows.row_ids import ROW
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.settings import Settings
from trainfeed.trainer.attachment import FrameworkSession

if TYPE_CHECKING:
    from swift.arguments import SftArguments
    from swift.pipelines.train.sft import SwiftSft

NAME, MEGATRON = "ms-swift", "Megatron-SWIFT"


class SwiftSession(FrameworkSession):
    """A session that patches ms-swift."""

    framework: SwiftFramework  # in the main process

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, video_hooks.locate)
        self.archived.root = os.path.expanduser(os.environ.get("ROOT_IMAGE_DIR", ""))
        self.takes_media = False  # whether the model does, once it is known
        self.has_ledger = False  # whether a ledger will follow, and with it the limit on bad rows
        self.prompt_limit: int | None = None  # at inference, the number of tokens that `fit_videos` fits a prompt to

    def install(self) -> None:
        super().install()
        reader, patches, wrap, everywhere = self.reader, self.patches, self.patches.wrap, self.patches.wrap_everywhere
        template, vision, fits = swift_module("template").Template, swift_module("vision"), self.settings.fit_videos
        fit = partial(fit_videos.encode_prompt, self.prompt_limit) if self.prompt_limit else fit_videos.encode
        wrap(template, "encode", bool(reader) and fits and fit, preprocessing.check_labels)
        # Lift the length limit to find a fit, or advise fitting; notice if another reader opens a video.
        fit_part = fit_videos.encode_part if fits else fit_videos.encode_or_advise
        wrap(template, "_encode_truncated", bool(reader) and fit_part, partial(video_hooks.encode, self))
        wrap(template, "_truncate", preprocessing.record_cut)  # record a cut, and refuse one inside a video
        wrap(template, "_preprocess_inputs", bool(reader) and audio_hooks.pair_audios, video_hooks.restore_frame_lists)
        # Retry, read archives and name the bad file. Audio is first cut to its span.
        everywhere(vision, "load_image", partial(video_hooks.load, self, "image"))
        cut_audio = partial(audio_hooks.cut_audio, reader) if reader else None
        everywhere(vision, "load_audio", cut_audio, partial(video_hooks.load, self, "audio"))
        for module in ("qwen_vl_utils.vision_process", "qwen_omni_utils.v2_5.vision_process"):
            patches.wrap_on_import(module, "fetch_image", partial(video_hooks.fetch_frame, self.retries))
        for kind in {meta.template_cls for meta in swift_module("templates").TEMPLATE_MAPPING.values()}:
            if kind.__name__ in families.FORMATS:  # fall back to the model's own processor
                wrap(kind, "_encode", families.encode)
                wrap(kind, "replace_tag", families.replace_tag)
        if reader is None:
            return
        qwen = partial(packages.require, swift_module("qwen_templates"))
        wrap(qwen("Qwen2VLTemplate"), "replace_tag", vllm_inputs.add_times, video_hooks.keep_uint8)
        wrap(qwen("Qwen2_5OmniTemplate"), "replace_tag", audio_hooks.limit_audio, video_hooks.keep_uint8)
        wrap(template, "_data_collator_mm_data", video_hooks.join_without_copy)
        for name in decode_helpers.HELPERS:  # decode with our reader
            everywhere(vision, name, partial(decode_helpers.run_with_reader, reader))
        everywhere(vision, "load_file", audio_hooks.refuse_a_span)  # a download would ignore it
        hf_hooks.install_omni(patches)
        if fits:  # `fetch_video` and `smart_resize`
            patches.when_imported("qwen_vl_utils.vision_process", partial(fit_videos.patch_qwen_utils, patches))
        if is_version_3():  # its Omni template calls librosa itself, and tells the processor no frame rate
            cut_audio = partial(audio_hooks.cut_video_audio, reader)
            patches.when_imported("librosa.core.audio", lambda module: everywhere(module, "load", cut_audio))
            for family, name in (("qwen2_5_omni", "Qwen2_5OmniProcessor"), ("qwen3_omni_moe", "Qwen3OmniMoeProcessor")):
                patch = partial(audio_hooks.patch_omni_processor, patches, name)
                patches.when_imported(f"transformers.models.{family}.processing_{family}", patch)

    def patch_pipeline(self, timeout_s: float) -> None:
        """Patch the loading of the model, the template and the data."""
        framework, wrap, has_trainer = self.framework, self.patches.wrap, self.framework.name != MEGATRON
        datasets, pipeline = SwiftDatasetHooks(self, framework.provenance, timeout_s), swift_module("sft").SwiftSft
        resume = has_trainer and self._choose_checkpoint
        wrap(pipeline, "_prepare_model_tokenizer", resume, self.timing("model_load"), families.refuse_packing)
        wrap(pipeline, "_save_trainer_state", has_trainer and _unless_stopped)
        wrap(pipeline, "_prepare_template", self._prepare_template)
        wrap(pipeline, "_prepare_dataset", self.timing("dataset_map"), partial(self._prepare_dataset, datasets))
        wrap(pipeline, "_show_dataset", datasets.show)
        # Follow each row through each stage, and take the id column off at the end.
        self.patch_loading(datasets)
        wrap(pipeline, "_save_val_dataset", datasets.save_without_ids)
        wrap(pipeline, "_encode_dataset", datasets.encode)
        wrap(pipeline, "_post_process_datasets", datasets.post_process)
        wrap(swift_module("sft"), "IterablePackingDataset", datasets.pack_stream)

    def patch_loading(self, datasets: SwiftDatasetHooks) -> None:
        """Patch the loading of data sets, so that each row gets an id."""
        framework, wrap = self.framework, self.patches.wrap
        loader, cached = swift_module("dataset_loader").DatasetLoader, swift_module("cached_datasets")
        preprocessor = swift_module("preprocessor").RowPreprocessor
        wrap(loader, "_load_dataset_path", datasets.load)
        wrap(loader, "_load_repo_dataset", datasets.load)
        wrap(cached, "load_from_disk", datasets.load)
        wrap(cached, "_select_dataset", datasets.select)
        self.patches.replace(preprocessor, "standard_keys", [*preprocessor.standard_keys, ROW])
        wrap(preprocessor, "__call__", datasets.map)
        # Find unread, ambiguous and missing columns, and join paths with lists of frames.
        wrap(preprocessor, "remove_useless_columns", partial(columns.record_unread, framework))
        wrap(preprocessor, "prepare_dataset", partial(columns.record_ambiguous, framework))
        for name in ("concat_datasets", "interleave_datasets"):
            wrap(loader, name if hasattr(loader, name) else f"_{name}", columns.join)  # private in version 3

    def patch_trainers(self) -> None:
        """Attach to the trainer, and keep fillers out of what ms-swift's trainers compute."""
        wrap, when_imported = self.patches.wrap, self.patches.when_imported

        def in_rounds(trainer: type) -> None:
            wrap(trainer, "_generate_and_score_completions", rollouts.generate_and_score)
            wrap(trainer, "compute_loss", rollouts.compute_loss)  # apply the scale that makes up for fillers

        def grpo(module: ModuleType) -> None:
            in_rounds(module.GRPOTrainer)
            wrap(module.GRPOTrainer, "_compute_advantages", rollouts.compute_advantages)
            wrap(module.GRPOTrainer, "compute_std", rollouts.compute_std)  # make `dynamic_sample` replace fillers
            wrap(module.GRPOTrainer, "_prepare_batch_inputs", rollouts.prepare_batches)
            wrap(module.GRPOTrainer, "_prefetch", rollouts.prefetch)  # do not count the batch that is read ahead

        self.attach_to_every_trainer(around_train=mixed_rows.train)  # `Trainer.train`, `evaluate` and `predict`
        wrap(swift_module("trainer_mixin").SwiftMixin, "prepare_logits_to_keep", preprocessing.keep_few_logits)
        wrap(swift_module("qwen_templates").Qwen2VLTemplate, "_post_encode", ModelHooks.embed_shared)  # share_prefix
        when_imported("swift.rlhf_trainers.grpo_trainer", grpo)
        when_imported("swift.trainers.rlhf_trainer.grpo_trainer", grpo)  # version 3, whose GKD has no rounds
        when_imported("swift.rlhf_trainers.gkd_trainer", lambda module: in_rounds(module.GKDTrainer))

    def _choose_checkpoint(self, original: Original, pipeline: "SwiftSft", /, *given: Any, **named: Any) -> object:
        """Resume only from a complete checkpoint. `output_dir` as the checkpoint means the last one, if any."""
        args, training = pipeline.args, pipeline.args.training_args
        asked = args.resume_from_checkpoint and Path(args.resume_from_checkpoint)
        if args.resume_only_model and args.ignore_data_skip:  # it takes the weights alone, from any folder
            if asked and (asked / atomic.MARK).exists():
                atomic.require_complete(asked, self.ranks_so_far(training))
            return original(pipeline, *given, **named)
        if asked and not args.resume_only_model and asked.resolve() == Path(args.output_dir).resolve():
            # ms-swift has no value that means "the last one, if there is any", which a requeued job needs.
            complete = atomic.choose(Path(args.output_dir), self.ranks_so_far(training))
            args.resume_from_checkpoint = training.resume_from_checkpoint = str(complete) if complete else None
        self.before_model_loads(training)
        return original(pipeline, *given, **named)

    def _prepare_template(self, original: Original, pipeline: "SwiftSft", /) -> None:
        """Keep the template, make it refuse rows with no label, and refuse a `fit_videos` that cannot apply."""
        original(pipeline)
        self.framework.template = pipeline.template
        if getattr(pipeline.args, "rlhf_type", None) not in ("grpo", "gkd", "ppo"):  # those generate their answers
            preprocessing.require_labels(pipeline.template, self.framework.label_hints)
        fit_videos.refuse_if_unsupported(self.settings, vars(pipeline.args))

    def _prepare_dataset(self, hooks: SwiftDatasetHooks, original: Original, pipeline: "SwiftSft", /) -> object:
        """Prepare the data, and stop for too many bad rows before the tuner, the optimizer and the engine are built."""
        self.takes_media = bool(pipeline.args.model_meta.is_multimodal)
        datasets = hooks.without_ids(original(pipeline))
        if not self.has_ledger:
            return datasets
        framework, (train, validation) = self.framework, datasets
        summaries = {TRAINING: framework.summarize(train, training=True)}
        args = getattr(pipeline.args, "training_args", None)  # Megatron-SWIFT has none
        if (args is None or args.do_eval) and (summary := framework.summarize(validation, training=False)):
            samples = framework.samples(validation)
            if args and samples.has_media and (pipeline.args.lazy_tokenize or not samples.has_labels):
                row_ids = framework.provenance.row_ids_of(samples.base, False)
                summary.events += find_bad_rows(self, self.ranks_so_far(args), samples, row_ids)
            summaries["eval"] = summary
        stop_if_too_many_are_bad(self, framework.provenance.catalog, summaries, pipeline.args.output_dir)
        return datasets


def _unless_stopped(original: Original, /, *args: object, **kwargs: object) -> object:
    """Skip this call, which ms-swift makes in a `finally`, after a stop or one of our errors.

    It would push to the hub, and make the links `last` and `best`, which it cannot make twice.
    """
    return None if isinstance(sys.exc_info()[1], Stopped | TrainfeedError) else original(*args, **kwargs)


def switch_on(settings: Settings, args: "SftArguments") -> None:
    """Open the session in the main process. The arguments do not have their derived values yet."""
    is_megatron = hasattr(args, "micro_batch_size")
    own_loop = "PPO" if getattr(args, "rlhf_type", None) == "ppo" else None
    if is_megatron and not hasattr(args, "callbacks"):
        own_loop = "Megatron-SWIFT before version 4"
    if is_megatron:
        settings.refuse(["light_batches"], f"{MEGATRON} passes its batches to the model itself")

    session = SwiftSession(settings).open()
    unset = [name for name in (autosize.WORKERS, autosize.PREFETCH) if getattr(args, name, 0) is None]
    session.has_ledger = not own_loop
    session.framework = SwiftFramework(MEGATRON if is_megatron else NAME, None, unset, vars(args))
    session.patch_pipeline(args.ddp_timeout)
    if is_megatron and not own_loop:
        megatron.refuse_settings(settings)
        train = partial(megatron.train, session)
        session.patches.wrap_on_import("swift.megatron.trainers.base", "BaseMegatronTrainer.train", train)
    elif not own_loop:
        session.patch_trainers()
    session.announce(f"{session.framework.name} {packages.version_of('swift')}")
    if own_loop:
        session.report_own_loop(own_loop)

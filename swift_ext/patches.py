"""Applies trainfeed's patches to ms-swift. This table lists all of them.

Where an attribute has several numbered rows, 1 is the outermost wrap: it is called first, and returns last. A wrap that
is applied later lies further out. [R] needs our reader (`video_backend` is not "stock"). [T] is temporary: it lasts for
one call or one training loop. `modules` has the paths in versions 3 and 4. The patches that both adapters share are in
`trainfeed.reading.session` and `trainfeed.trainer.attachment`.

  Foreign attribute                        Our module              Why, and for which versions

Arguments. This lasts as long as the process:
  BaseArguments._init_model_kwargs         register                Read the settings, and switch on

The pipeline and its data, in the main process:
  SwiftSft._prepare_model_tokenizer        1 resume                Choose the checkpoint (not in Megatron-SWIFT)
                                           2 patches               Time it (`Session.timing`)
                                           3 video.families        Refuse packing that cannot work
  SwiftSft._prepare_template               1 patches               Afterwards, refuse an unsupported `fit_videos`
                                           2 patches               Afterwards, keep the template; require labels
  SwiftSft._prepare_dataset                1 patches               Time it (`Session.timing`)
                                           2 patches               Stop for too many bad rows
                                           3 data.dataset_hooks    Remove the id column
  SwiftSft._encode_dataset                 data.dataset_hooks      Record each row's split
  SwiftSft._post_process_datasets          data.dataset_hooks      Remove the id column, except from streams
  SwiftSft._save_val_dataset               data.dataset_hooks      Save without the id column
  SwiftSft._show_dataset                   1 data.dataset_hooks    Do not decode the example row
                                           2 data.dataset_hooks    Do not fail on a bad example row
  LazyLLMDataset.traceback_limit           data.dataset_hooks      [T] Print no traceback for that row
  SwiftSft._save_trainer_state             resume                  Skip it after a stop (not in Megatron-SWIFT)
  sft.IterablePackingDataset               data.dataset_hooks      Follow rows into streamed packs
  DatasetLoader._load_dataset_path         data.dataset_hooks      Add row ids; replace video bytes with text
  DatasetLoader._load_repo_dataset         data.dataset_hooks      The same
  DatasetLoader.concat_datasets            data.columns            Join paths with lists of frames (private in 3)
  DatasetLoader.interleave_datasets        data.columns            The same
  cached_datasets.load_from_disk           data.dataset_hooks      Add row ids to a `cached_dataset`
  cached_datasets._select_dataset          data.dataset_hooks      Record the rows that are too long
  RowPreprocessor.standard_keys            data.dataset_hooks      Keep the id column
  RowPreprocessor.__call__                 data.dataset_hooks      Map through our row map
  RowPreprocessor.batched_preprocess       data.dataset_hooks      [T] Run that row map
  RowPreprocessor.remove_useless_columns   data.columns            Find unread columns of media
  RowPreprocessor.prepare_dataset          data.columns            Find ambiguous and missing columns
  preprocessor.logger.warning              data.preprocessing      [T] Hide the advice to turn `strict` off

Templates and media, in loader workers too:
  Template.encode                          1 video.fit_videos      [R] Find the fit (`fit_videos`)
                                           2 data.labels           Refuse a row with no label
  Template._encode_truncated               1 video.fit_videos      [R] Lift the limit to fit, or advise fitting
                                           2 video.video_hooks     Notice if another reader opens a video
  Template._truncate                       data.preprocessing      Record a cut; refuse one inside a video
  Template._preprocess_inputs              1 video.segment_hooks   [R] Give audio its video's span
                                           2 video.media_hooks     Restore lists of frames
  Template._data_collator_mm_data          video.video_hooks       [R] Do not copy a batch's only video
  Qwen2VLTemplate.replace_tag              video.video_hooks       [R] Keep the frames as uint8
  Qwen2_5OmniTemplate.replace_tag          1 video.segment_hooks   [R] Remember the video's span, for its audio
                                           2 video.video_hooks     [R] Keep the frames as uint8
  _encode, replace_tag of four templates   video.families          Fall back to the model's own processor
  vision.load_image                        video.media_hooks       Retry, read archives, name the bad image
  vision.load_audio                        1 video.segment_hooks   [R] Cut audio to its span
                                           2 video.media_hooks     Retry, read archives, name the bad audio
  vision.load_video_* (five helpers)       video.decode_helpers    [R] Decode with our reader
  sys.modules["decord"], av.open           video.decode_helpers    [R] [T] Give those helpers a fake video
  vision.load_file                         1 video.decode_helpers  [R] [T] Pass that fake video through
                                           2 video.segment_hooks   [R] Refuse a URL whose span would be ignored
  qwen_{vl,omni}_utils: fetch_image        video.media_hooks       Retry, and name the bad frame
  qwen_vl_utils: fetch_video               video.fit_videos        [R] Read the fitted frames (`fit_videos`)
  qwen_vl_utils: smart_resize              video.fit_videos        [R] Use the fitted size (`fit_videos`)
  librosa.load                             video.omni_v3           [R] Cut a video's audio to its span (3 only)
  Both Omni processors' __call__           video.omni_v3           [R] Use the true frame rate (3 only)
  Qwen3OmniMoeProcessorKwargs._defaults    video.omni_v3           [R] Keep all audio (3 only)

Trainers, except in PPO and Megatron-SWIFT:
  Trainer.train                            1 mixed_rows            Keep ranks with and without media in sync
                                           2 trainfeed.trainer     Attach to the trainer
  args.ddp_find_unused_parameters          mixed_rows              [T] Let DDP skip the vision tower
  ddp_handler.find_unused_parameters       mixed_rows              [T] The same, for transformers 5
  models.qwen.is_deepspeed_enabled         mixed_rows              [T] Or else, always run the vision tower
  SwiftMixin.prepare_logits_to_keep        data.preprocessing      Do not compute all logits for a filler

GRPO and GKD. "Both" is GRPOTrainer, and GKDTrainer in version 4:
  Both: _generate_and_score_completions    rollouts                Mask fillers, and compute the loss scale
  Both: split_by_mini_batches              rollouts                [T] See which batches have fillers
  Both: compute_loss                       rollouts                Apply the loss scale
  Both: resample_encode_failed_inputs      rollouts                [T] Do not swap rows silently
  dynamic_resample_iterator, args.seed     rollouts                [T] Resample through our loader
  GRPOTrainer._compute_advantages          rollouts                Leave fillers out
  Its gather, gather_object, _logs         rollouts                [T] Leave them out of the metrics too
  GRPOTrainer.compute_std                  rollouts                Make `dynamic_sample` replace fillers
  GRPOTrainer._prefetch                    rollouts                Do not count the batch that is read ahead

Megatron-SWIFT, from version 4. `trainer` is a BaseMegatronTrainer:
  BaseMegatronTrainer.train                megatron.loop           Follow the run
  trainer._prepare_dataloader              1 megatron.loop         [T] Wrap the loaders
                                           2 megatron.trial        Add the heavy steps (`tune` only)
  trainer.call_event                       1 megatron.loop         [T] Drive the lifecycle
                                           2 megatron.trial        Drive the probe (`tune` only)
  trainer.train_step                       megatron.loop           [T] Name the rows in an out-of-memory error
  trainer.evaluate, save_checkpoint        megatron.loop           [T] Time them
  The loader's batch_sampler               1 megatron.batches      See which samples are drawn
                                           2 megatron.trial        Swap in the heavy batches (`tune` only)
  The loader's dataset, collate_fn         megatron.batches        Use our collator

Only in commands. These lie outside the wraps above:
  SwiftSft._show_dataset                   commands.preflight      [T] Print no example
  _encode_dataset, _post_process_datasets  commands.show           [T] Skip encoding
  SwiftSft._prepare_dataset                verify_run              Replay the first run's rows (reference run)
"""

import functools
import os
from typing import TYPE_CHECKING

from swift_ext import mixed_rows, rollouts
from swift_ext.data import columns, labels, preprocessing
from swift_ext.data.dataset_hooks import SwiftDatasetHooks
from swift_ext.framework import SwiftFramework
from swift_ext.megatron import loop as megatron
from swift_ext.modules import swift_module
from swift_ext.video import decode_helpers, families, fit_videos, media_hooks, segment_hooks, video_hooks
from trainfeed.loader import autosize
from trainfeed.loader.collator import find_bad_rows
from trainfeed.rows.accounting.ledger import stop_if_too_many_are_bad
from trainfeed.rows.accounting.totals import TRAINING
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.settings import Settings
from trainfeed.trainer.attachment import FrameworkSession

if TYPE_CHECKING:
    from swift.arguments import SftArguments
    from swift.pipelines.train.sft import SwiftSft
    from torch.utils.data import Dataset

NAME, MEGATRON = "ms-swift", "Megatron-SWIFT"


class SwiftSession(FrameworkSession):
    """A session with the patches that loader workers need too."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, video_hooks.locate)
        self.archived.root = os.path.expanduser(os.environ.get("ROOT_IMAGE_DIR", ""))
        self.takes_media = False  # whether the model does, once it is known
        self.has_ledger = False  # whether a ledger will follow, and with it the limit on bad rows

    def install(self) -> None:
        super().install()
        patches = self.patches
        patches.wrap(swift_module("template").Template, "_truncate", preprocessing.record_cut)
        patches.wrap(swift_module("template").Template, "encode", labels.encode)
        patches.wrap(
            swift_module("template").Template, "_encode_truncated", functools.partial(video_hooks.encode, self)
        )
        media_hooks.install(self)
        families.install(patches)
        if self.reader is None:
            return
        patches.wrap(swift_module("template").Template, "_data_collator_mm_data", video_hooks.join_without_copy)
        for name in ("Qwen2VLTemplate", "Qwen2_5OmniTemplate"):
            patches.wrap(packages.require(swift_module("qwen_templates"), name), "replace_tag", video_hooks.keep_uint8)
        for name in decode_helpers.HELPERS:
            patches.wrap_everywhere(
                swift_module("vision"), name, functools.partial(decode_helpers.run_with_reader, self.reader)
            )
        segment_hooks.install(patches, self.reader)
        fit_videos.install(patches, self.settings.fit_videos)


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
    session.framework = framework = SwiftFramework(MEGATRON if is_megatron else NAME, None, unset, vars(args))
    SwiftDatasetHooks(session, session.framework.provenance, args.ddp_timeout).install()
    patches, pipeline = session.patches, swift_module("sft").SwiftSft
    columns.install(patches, framework.provenance.catalog, framework.unread_columns, framework.label_hints)
    patches.wrap(pipeline, "_prepare_dataset", functools.partial(_prepare_dataset, session))
    patches.wrap(pipeline, "_prepare_dataset", session.timing("dataset_map"))
    patches.wrap(pipeline, "_prepare_model_tokenizer", families.refuse_packing)
    patches.wrap(pipeline, "_prepare_model_tokenizer", session.timing("model_load"))
    patches.wrap(pipeline, "_prepare_template", functools.partial(_keep_template, framework))
    patches.wrap(pipeline, "_prepare_template", functools.partial(_refuse_if_unsupported, settings))
    if is_megatron and not own_loop:
        megatron.install(session)
    elif not own_loop:
        session.attach_to_every_trainer()
        mixed_rows.install(patches)
        rollouts.install(patches)
        patches.wrap(swift_module("trainer_mixin").SwiftMixin, "prepare_logits_to_keep", preprocessing.keep_few_logits)
    session.announce(f"{session.framework.name} {packages.version_of('swift')}")
    if own_loop:
        session.tell_of_own_loop(own_loop)


def _prepare_dataset(session: SwiftSession, original: Original, pipeline: "SwiftSft", /) -> list["Dataset | None"]:
    """Prepare the data, and stop for too many bad rows before the tuner, the optimizer and the engine are built."""
    session.takes_media = bool(pipeline.args.model_meta.is_multimodal)
    datasets: list[Dataset | None] = original(pipeline)
    if not session.has_ledger:
        return datasets
    framework, (train, validation) = session.framework, datasets
    summaries = {TRAINING: framework.summarize(train, training=True)}
    args = getattr(pipeline.args, "training_args", None)  # Megatron-SWIFT has none
    if (args is None or args.do_eval) and (summary := framework.summarize(validation, training=False)):
        samples = framework.samples(validation)
        if args and samples.has_media and (pipeline.args.lazy_tokenize or not samples.has_labels):
            world = session.ranks_so_far(args)
            summary.events += find_bad_rows(
                session, world, samples, framework.provenance.row_ids_of(samples.base, False)
            )
        summaries["eval"] = summary
    stop_if_too_many_are_bad(session, framework.provenance.catalog, summaries, pipeline.args.output_dir)
    return datasets


def _keep_template(framework: SwiftFramework, original: Original, pipeline: "SwiftSft", /) -> None:
    original(pipeline)
    framework.template = pipeline.template
    if getattr(pipeline.args, "rlhf_type", None) not in ("grpo", "gkd", "ppo"):  # those generate their answers
        labels.require(pipeline.template, framework.label_hints)


def _refuse_if_unsupported(settings: Settings, original: Original, pipeline: "SwiftSft", /) -> None:
    original(pipeline)
    fit_videos.refuse_if_unsupported(settings, vars(pipeline.args))

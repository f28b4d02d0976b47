"""Everything that trainfeed changes in ms-swift."""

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
from trainfeed.loader.early_check import find_bad_rows
from trainfeed.rows.accounting.bad_rows import TRAINING
from trainfeed.rows.accounting.ledger import stop_if_too_many_are_bad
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
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, video_hooks.locate)
        self.archived.root = os.path.expanduser(os.environ.get("ROOT_IMAGE_DIR", ""))
        self.takes_media = False  # whether the model does, once it is known
        self.has_ledger = False  # whether a ledger will follow, and with it the limit on bad rows

    def install(self) -> None:
        super().install()
        patches = self.patches
        patches.wrap(swift_module("template").Template, "_truncate", preprocessing.note_cut)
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
        for name in decode_helpers.SERVED:
            patches.wrap_everywhere(swift_module("vision"), name, functools.partial(decode_helpers.serve, self.reader))
        segment_hooks.install(patches, self.reader)
        fit_videos.install(patches, self.settings.fit_videos)


def switch_on(settings: Settings, args: "SftArguments") -> None:
    """In the main process, before the arguments have their derived values."""
    is_megatron = hasattr(args, "micro_batch_size")
    own_loop = "PPO" if getattr(args, "rlhf_type", None) == "ppo" else None
    if is_megatron and not hasattr(args, "callbacks"):
        own_loop = "Megatron-SWIFT before version 4"
    if is_megatron:
        settings.refuse(["light_batches"], f"{MEGATRON} hands its batches to the model itself")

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
    patches.wrap(pipeline, "_prepare_template", functools.partial(_refuse_if_unserved, settings))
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
    """Stops for too many bad rows before the tuner, the optimizer and the engine are built."""
    session.takes_media = bool(pipeline.args.model_meta.is_multimodal)
    datasets: list[Dataset | None] = original(pipeline)
    if not session.has_ledger:
        return datasets
    framework, (train, validation) = session.framework, datasets
    accounts = {TRAINING: framework.account(train, training=True)}
    args = getattr(pipeline.args, "training_args", None)  # Megatron-SWIFT has none
    if (args is None or args.do_eval) and (account := framework.account(validation, training=False)):
        samples = framework.samples(validation)
        if args and samples.has_media and (pipeline.args.lazy_tokenize or not samples.has_labels):
            world = session.ranks_so_far(args)
            account.notes += find_bad_rows(session, world, samples, framework.provenance.origins(samples.base, False))
        accounts["eval"] = account
    stop_if_too_many_are_bad(session, framework.provenance.catalog, accounts, pipeline.args.output_dir)
    return datasets


def _keep_template(framework: SwiftFramework, original: Original, pipeline: "SwiftSft", /) -> None:
    original(pipeline)
    framework.template = pipeline.template
    if getattr(pipeline.args, "rlhf_type", None) not in ("grpo", "gkd", "ppo"):  # those generate their answers
        labels.require(pipeline.template, framework.label_hints)


def _refuse_if_unserved(settings: Settings, original: Original, pipeline: "SwiftSft", /) -> None:
    original(pipeline)
    fit_videos.refuse_if_unserved(settings, vars(pipeline.args))

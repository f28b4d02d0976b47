"""Everything that trainfeed changes in ms-swift."""

from typing import Any

from swift_ext import encoding, helpers, megatron, video
from swift_ext.data import DatasetHooks
from swift_ext.homes import home
from swift_ext.host import SwiftHost
from trainfeed import activation, console, patching
from trainfeed.libraries import hooks as libraries
from trainfeed.loop.attachment import attach_to_every_trainer
from trainfeed.monitor import phases
from trainfeed.schedule import tuning
from trainfeed.settings import TRAINER_SETTINGS, VIDEO_SETTINGS, Settings

NAME, MEGATRON = "ms-swift", "Megatron-SWIFT"
current: SwiftHost  # of the latest run, for `check` and `prepare`


def install(settings: Settings) -> None:
    """In every process."""
    libraries.install(settings, video.locate)
    patching.wrap(home("template").Template, "_truncate", encoding.note_cut)
    if settings.video:
        patching.wrap(home("template").Template, "_data_collator_mm_data", video.join_without_copy)
        for name in ("Qwen2VLTemplate", "Qwen2_5OmniTemplate"):
            patching.wrap(patching.require(home("qwen_templates"), name), "replace_tag", video.keep_uint8)
        for name in helpers.SERVED:
            patching.wrap_everywhere(home("vision"), name, helpers.serve)


def switch_on(settings: Settings, args: Any) -> None:
    """In the main process, before the arguments have their derived values."""
    global current
    is_megatron = hasattr(args, "micro_batch_size")
    own_loop = "PPO" if getattr(args, "rlhf_type", None) == "ppo" else None
    if is_megatron and not hasattr(args, "callbacks"):
        own_loop = "Megatron-SWIFT before version 4"
    if own_loop:
        settings.refuse(TRAINER_SETTINGS, f"{own_loop} has a training loop of its own")
    activation.activate(__name__, settings)

    unset = [name for name in (tuning.WORKERS, tuning.PREFETCH) if getattr(args, name, 0) is None]
    current = host = SwiftHost(MEGATRON if is_megatron else NAME, None, unset, vars(args))
    DatasetHooks(host.provenance).install()
    pipeline = home("sft").SwiftSft
    patching.wrap(pipeline, "_prepare_dataset", phases.timed("dataset_map"))
    patching.wrap(pipeline, "_prepare_model_tokenizer", phases.timed("model_load"))
    patching.wrap(pipeline, "_prepare_template", tell_if_unserved)
    if is_megatron and not own_loop:
        megatron.install(settings, host)
    elif not own_loop:
        attach_to_every_trainer(host)
        patching.wrap(home("trainer_mixin").SwiftMixin, "prepare_logits_to_keep", encoding.keep_few_logits)
    activation.announce(f"{host.name} {patching.version_of('swift')}", own_loop)


def tell_if_unserved(original: Any, pipeline: Any, /) -> None:
    original(pipeline)
    settings = activation.settings()
    if settings.video and (reader := video.own_reader(pipeline.args.template)):
        because = f"the {pipeline.args.template} template reads video with {reader}"
        settings.refuse(VIDEO_SETTINGS, because)
        console.say(f"The stock video reader stays in use, because {because}.")

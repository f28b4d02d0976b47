"""Loads a config's data as `llamafactory-cli train` would, with no weights and no GPU."""

import sys
from pathlib import Path

from llamafactory_ext import tokenized_path
from llamafactory_ext.hooks import NAME, LlamaFactorySession
from llamafactory_ext.key import KEY, add_key, settings_from
from llamafactory_ext.media_hooks import with_frame_lists
from trainfeed.commands.balancing import under_engine
from trainfeed.commands.job import Job, require_known_extension, trainer_plan
from trainfeed.rows.row_map import Row
from trainfeed.runtime import machine, packages, patching
from trainfeed.schedule.plan import Plan

_NEEDS_A_GPU_OR_A_MODEL = (
    *("deepspeed", "fsdp", "fsdp_config", "bf16", "fp16", "fp8", "pure_bf16", "tf32", "ddp_backend", "optim"),
    *("use_unsloth", "enable_liger_kernel", "resume_from_checkpoint", "use_swanlab", "push_to_hub"),
)


def load(path: Path, overrides: list[str], only_checks: bool, folder: str) -> Job:
    require_known_extension(path, NAME)
    parser = packages.module("llamafactory.hparams.parser")
    add_key(parser)
    with patching.replaced(sys, "argv", ["train", str(path), *overrides]):
        given = parser.read_args()
    config = {name: value for name, value in given.items() if name not in _NEEDS_A_GPU_OR_A_MODEL}
    config.update(use_cpu=True, output_dir=folder, report_to="none", log_level="error")
    config[KEY] = config[KEY] if settings_from(config.get(KEY)) else True
    if streams := config.get("streaming"):
        config.update(streaming=False, val_size=int(config.get("val_size") or 0))
    path_given = config.get("tokenized_path")
    from_disk = bool(path_given) and packages.module("llamafactory.data.loader").has_tokenized_data(path_given)
    if only_checks and not from_disk:
        config.update(overwrite_cache=True, tokenized_path=None, preprocessing_num_workers=machine.cores())
    model_args, data_args, training_args, finetuning_args, _ = parser.get_train_args(config)
    session = LlamaFactorySession.current()
    session.datasets.keeps_books = False

    data = packages.module("llamafactory.data")
    tools = packages.module("llamafactory.model").load_tokenizer(model_args)
    template = data.get_template_and_fix_tokenizer(tools["tokenizer"], data_args)
    stage = "rm" if finetuning_args.stage == "dpo" else finetuning_args.stage
    datasets = tokenized_path.splits(data.get_dataset(template, model_args, data_args, training_args, stage, **tools))

    def read_media(sample: Row, with_videos: bool) -> None:
        plugin, processor = template.mm_plugin, tools["processor"]
        # Some plugins count their tokens without opening the files.
        if images := sample.get("images"):
            limits = {name: getattr(model_args, name) for name in ("image_max_pixels", "image_min_pixels")}
            plugin._regularize_images(images, **limits)
        if audios := sample.get("audios"):
            plugin._regularize_audios(audios, sampling_rate=model_args.audio_sampling_rate)
        if with_videos and sample.get("videos"):
            plugin._get_mm_inputs([], with_frame_lists(sample)["videos"], [], processor)

    def plan(ranks: int) -> Plan:
        return trainer_plan(training_args, session.settings, None if streams else len(datasets["train"]), ranks)

    reuse = None
    if streams:
        reuse = "streaming: false"
    elif data_args.overwrite_cache and not path_given:
        reuse = "overwrite_cache: false"
    rules = session.framework.balance_rules(training_args, counts_tokens=tools["processor"] is None)
    rules = under_engine(rules, training_args, given)
    return Job(
        session, session.framework, datasets, read_media, plan, reuse, from_disk, bool(streams), balance_rules=rules
    )

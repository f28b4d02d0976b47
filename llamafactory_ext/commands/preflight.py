"""Loads a config's data as `llamafactory-cli train` would, with no weights and no GPU."""

import sys
from pathlib import Path
from typing import Any

from llamafactory_ext.data import tokenized_path
from llamafactory_ext.key import KEY, add_key, settings_from
from llamafactory_ext.patches import NAME, LlamaFactorySession
from llamafactory_ext.video.media_hooks import with_frame_lists
from trainfeed.commands.job import (
    STREAMED,
    Job,
    datasets_given_to,
    require_known_extension,
    trainer_orders,
    trainer_plan,
    under_engine,
)
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime import machine, packages, patching
from trainfeed.schedule.plan import Plan

_NEEDS_A_GPU_OR_A_MODEL = (
    *("deepspeed", "fsdp", "fsdp_config", "bf16", "fp16", "fp8", "pure_bf16", "tf32", "ddp_backend", "optim"),
    *("use_unsloth", "enable_liger_kernel", "resume_from_checkpoint", "use_swanlab", "push_to_hub"),
)


class LlamaFactorySetup:
    """Holds a config's arguments, tokenizer and template, in an open session. It writes only to `folder`."""

    def __init__(self, path: Path, overrides: list[str], only_checks: bool, folder: str) -> None:
        require_known_extension(path, NAME)
        parser = packages.module("llamafactory.hparams.parser")
        add_key(parser)
        with patching.replaced(sys, "argv", ["train", str(path), *overrides]):
            self.given = parser.read_args()
        config = {name: value for name, value in self.given.items() if name not in _NEEDS_A_GPU_OR_A_MODEL}
        config.update(use_cpu=True, output_dir=folder, report_to="none", log_level="error")
        config[KEY] = config[KEY] if settings_from(config.get(KEY)) else True
        self.streams = bool(config.get("streaming"))
        if self.streams:
            config.update(streaming=False, val_size=int(config.get("val_size") or 0))
        stored = config.get("tokenized_path")
        self.from_disk = bool(stored) and packages.module("llamafactory.data.loader").has_tokenized_data(stored)
        if only_checks and not self.from_disk:
            config.update(overwrite_cache=True, tokenized_path=None, preprocessing_num_workers=machine.cores())
        self.model_args, self.data_args, self.training_args, self.finetuning_args, _ = parser.get_train_args(config)
        self.session = LlamaFactorySession.current()
        self.session.datasets.has_ledger = False

        self._data = packages.module("llamafactory.data")
        self.tools = packages.module("llamafactory.model").load_tokenizer(self.model_args)
        self.template = self._data.get_template_and_fix_tokenizer(self.tools["tokenizer"], self.data_args)
        self.stage = "rm" if self.finetuning_args.stage == "dpo" else self.finetuning_args.stage

    def datasets(self) -> dict[str, Any]:
        """Load and tokenize the data, and return the splits by name."""
        arguments = self.model_args, self.data_args, self.training_args
        return tokenized_path.splits(self._data.get_dataset(self.template, *arguments, self.stage, **self.tools))

    def read_media(self, sample: Row, with_videos: bool) -> Row | None:
        """Read a sample's images and audio. With `with_videos`, also return the model inputs of its videos."""
        plugin, processor = self.template.mm_plugin, self.tools["processor"]
        # Some plugins count their tokens without opening the files.
        if images := sample.get("images"):
            limits = {name: getattr(self.model_args, name) for name in ("image_max_pixels", "image_min_pixels")}
            plugin._regularize_images(images, **limits)
        if audios := sample.get("audios"):
            plugin._regularize_audios(audios, sampling_rate=self.model_args.audio_sampling_rate)
        if not (with_videos and sample.get("videos")):
            return None
        inputs: Row = plugin._get_mm_inputs([], with_frame_lists(sample)["videos"], [], processor)
        return inputs


def load(path: Path, overrides: list[str], only_checks: bool, folder: str) -> Job:
    """Load a config's data, and return the job for `check` or `prepare`."""
    setup = LlamaFactorySetup(path, overrides, only_checks, folder)
    with datasets_given_to(packages.module("llamafactory.data.loader"), "_get_preprocessed_dataset") as converted:
        datasets = setup.datasets()
    session, training_args, streams = setup.session, setup.training_args, setup.streams

    def plan(ranks: int) -> Plan:
        return trainer_plan(training_args, session.settings, None if streams else len(datasets["train"]), ranks)

    tokenizes_again = setup.data_args.overwrite_cache and not setup.given.get("tokenized_path")
    reuse = "overwrite_cache: false" if tokenizes_again else None
    rules = session.framework.balance_rules(training_args, counts_tokens=setup.tools["processor"] is None)
    rules = under_engine(rules, training_args, setup.given)
    orders = trainer_orders(training_args, len(datasets["train"]), not setup.finetuning_args.disable_shuffling)
    if streams:
        orders = STREAMED
    elif setup.data_args.packing and not setup.from_disk:
        orders = "which rows share a pack depends on preprocessing_num_workers"
    job = Job(session, datasets, plan, rules, orders, reuse, streams, setup.read_media, setup.from_disk)
    job.why_no_grouping = session.framework.why_no_grouping(training_args, session.settings)
    job.converted = converted
    return job

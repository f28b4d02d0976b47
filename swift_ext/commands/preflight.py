"""Loads a config's data as `swift sft` would, with no weights and no GPU, and predicts the run's plan and order."""

import dataclasses
import itertools
import json
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from swift_ext.commands.tune import arguments_of, is_megatron
from swift_ext.framework import has_rounds, loss_rules_of, swift_sharding
from swift_ext.megatron.loop import IN_MEGATRON
from swift_ext.megatron.steps import MegatronPlan
from swift_ext.modules import is_version_3, swift_module, template_class
from swift_ext.patches import NAME, SwiftSession
from swift_ext.register import PLUGIN
from swift_ext.video import fit_videos
from trainfeed.commands import job
from trainfeed.commands.job import AnyPlan, Config, EpochOrders, Job, trainer_orders, trainer_plan, under_engine
from trainfeed.errors import ScheduleError
from trainfeed.loader.sampler import OrderSpec
from trainfeed.runtime import machine, packages, patching
from trainfeed.schedule.layout import Geometry, Groups, Order, ceil_div
from trainfeed.schedule.plan import Plan
from trainfeed.settings import parse_boolean

_NEEDS_A_GPU_OR_A_MODEL = (
    *("deepspeed", "fsdp", "fsdp_config", "tf32", "ddp_backend", "optim", "sequence_parallel_size", "use_liger_kernel"),
    *("resume_from_checkpoint", "push_to_hub", "use_ray", "logging_dir", "callbacks"),
)
_PAIRED = ("dpo", "orpo", "simpo", "cpo", "kto", "rm")
_WITH_THE_TRAINERS_SAMPLER = ("orpo", "simpo", "cpo", "kto", "rm")


def _as_arguments(config: Config, folder: str) -> list[str]:
    """Turn a config into flags with ms-swift's own reader, which also applies the ENV block."""
    file, main = Path(folder) / "config.json", packages.module("swift.cli.main")
    file.write_text(json.dumps(config, default=str))
    arguments = [str(file)] if hasattr(main, "parse_yaml_args") else ["--config", str(file)]
    (getattr(main, "parse_yaml_args", None) or main.prepare_config_args)(arguments)
    return arguments


@dataclasses.dataclass(frozen=True)
class SwiftSetup:
    """Holds a config's pipeline, with its template, in an open session."""

    session: SwiftSession
    pipeline: Any  # a `SwiftSft`
    given: Config

    def is_on(self, name: str) -> bool:
        """Return whether the user switched this argument on. As in ms-swift, "false" in quotes is false."""
        return parse_boolean(self.given.get(name) or False)

    def datasets(self) -> tuple[Dataset, Dataset | None]:
        """Return the training dataset and the evaluation dataset."""
        with patching.Patches() as patches:
            patches.replace(self.pipeline, "_show_dataset", lambda *_: None)
            patches.wrap(swift_module("dataset_loader").DatasetLoader, "_load_repo_dataset", _without_renaming)
            train, evaluation = self.pipeline._prepare_dataset()
        return train, evaluation


def _without_renaming(original: patching.Original, /, *args: object, **kwargs: object) -> object:
    """Load a folder and leave it as it is. ms-swift renames its dataset_infos.json, so that `datasets` ignores it."""
    with patching.Patches() as patches:
        if os.path.isdir(next(value for value in args if isinstance(value, str))):
            patches.wrap_inside(swift_module("dataset_loader"), "os", "rename", lambda *_: None)
            patches.replace(packages.module("datasets.config"), "DATASETDICT_INFOS_FILENAME", "no such file")
        return original(*args, **kwargs)


def _model_of(checkpoint: object) -> str | None:
    """Return the model that a Megatron checkpoint was made from. Megatron-SWIFT uses it where `model` is not set."""
    stored = Path(str(checkpoint), "args.json")
    return json.loads(stored.read_bytes()).get("model") if checkpoint and stored.exists() else None


def generates_answers(config: Config) -> bool:
    """Return whether the trainer generates its own answers, as in GRPO, GKD and PPO."""
    return config.get("rlhf_type") not in (None, *_PAIRED)


def set_up(path: Path, overrides: list[str], only_checks: bool, folder: str) -> SwiftSetup:
    """Build a config's pipeline without weights. It writes only to `folder`."""
    if hasattr(packages.module("swift.cli.main"), "parse_yaml_args"):  # version 3's --config takes any name
        job.require_known_extension(path, NAME)
    given = arguments_of(path, overrides)
    kind = swift_module("rlhf").SwiftRLHF if given.get("rlhf_type") in _PAIRED else swift_module("sft").SwiftSft
    config = {name: value for name, value in given.items() if name not in _NEEDS_A_GPU_OR_A_MODEL and value is not None}
    if is_megatron(given) or generates_answers(given):  # their rows are read as for `swift sft`
        known = {field.name for field in dataclasses.fields(kind.args_class)} | {"ENV"}
        config = {name: value for name, value in config.items() if name in known}
        config.setdefault("attn_impl", "flash_attn")
        if "model" not in config and (model := _model_of(given.get("mcore_adapter") or given.get("mcore_model"))):
            config["model"] = model
    if given.get("rlhf_type") == "grpo":
        config.setdefault("truncation_strategy", "left")
        config.setdefault("gradient_accumulation_steps", 1)
    plugins = config.get("external_plugins") or []
    config.update(use_cpu=True, bf16=False, fp16=False, output_dir=folder, report_to="none", streaming=False)
    config["external_plugins"] = [*([plugins] if isinstance(plugins, str) else plugins), str(PLUGIN)]
    if only_checks:
        config.update(load_from_cache_file=False, dataset_num_proc=machine.cores(), strict=False)

    pipeline = kind.__new__(kind)
    super(swift_module("sft").SwiftSft, pipeline).__init__(_as_arguments(config, folder))
    args, pipeline.train_msg = pipeline.args, {}
    args.attn_impl = None  # packing demands flash_attn, with which no model can be built on a CPU
    needs_model = getattr(template_class(args.template), "use_model", False)
    without_weights = {"return_dummy_model": True} if needs_model else {"load_model": False}
    with torch.device("meta"):
        swift_module("sft").SwiftSft._prepare_model_tokenizer(pipeline, **without_weights)
    if given.get("rlhf_type") in ("grpo", "gkd"):  # so that rows stay as they are, and need no answer
        args.rlhf_type, args.lmbda = given["rlhf_type"], float(given.get("lmbda", 0.5))
        vars(args).update({name: parse_boolean(given.get(name) or False) for name in ("use_vllm", "seq_kd")})
    pipeline._prepare_template()
    session = SwiftSession.current()
    session.has_ledger = False
    fit_videos.refuse_if_unsupported(session.settings, {**vars(args), "rlhf_type": given.get("rlhf_type")})
    return SwiftSetup(session, pipeline, given)


def load(path: Path, overrides: list[str], only_checks: bool, folder: str) -> Job:
    """Load a config's data, and return the job for `check` or `prepare`."""
    setup = set_up(path, overrides, only_checks, folder)
    session, args, given = setup.session, setup.pipeline.args, setup.given
    streams, is_strict, in_megatron = setup.is_on("streaming"), setup.is_on("strict"), is_megatron(given)
    with job.datasets_given_to(setup.pipeline, "_encode_dataset") as converted:
        train, evaluation = setup.datasets()

    def plan(ranks: int) -> AnyPlan:
        samples = None if streams else len(train)
        if in_megatron:
            return _megatron_plan(given, samples, ranks, session.settings.save_every_epochs)
        kind, copies = given.get("rlhf_type"), min(int(given.get("sequence_parallel_size") or 1), ranks)
        found = trainer_plan(args.training_args, session.settings, samples, ranks // copies, kind in (None, "dpo"))
        if args.gradient_accumulation_steps is None:  # ms-swift's default depends on the number of ranks
            found = dataclasses.replace(found, accumulation=ceil_div(16, found.batch_size * ranks))
        return _in_rounds(found, given, samples, ranks, copies) if samples and has_rounds(kind) else found

    reuse = None if args.load_from_cache_file else "load_from_cache_file: true"
    datasets = {"train": train} if evaluation is None else {"train": train, "eval": evaluation}
    options = {**vars(args), "rlhf_type": given.get("rlhf_type")}
    if in_megatron:
        rules = dataclasses.replace(IN_MEGATRON, pads=not parse_boolean(given.get("padding_free", True)))
    else:
        rules = loss_rules_of(options, args.training_args, True)
    rules = under_engine(rules, args.training_args, given)
    orders = job.STREAMED if streams else (_megatron_orders if in_megatron else _trainer_orders)(args, given, train)
    framework = dataclasses.replace(session.framework, options=options)
    why_not = framework.why_no_grouping(args.training_args, session.settings)
    loaded = Job(session, datasets, plan, rules, orders, reuse, streams, is_strict=is_strict, why_no_grouping=why_not)
    loaded.converted = converted
    return loaded


def _in_rounds(plan: Plan, given: Config, rows: int, processes: int, copies: int) -> Plan:
    """Return the plan of GRPO or GKD. ms-swift computes its rounds only for the ranks that it is started on."""
    is_grpo, batch = given["rlhf_type"] == "grpo", plan.batch_size * processes
    generations = int(given.get("num_generations") or 8) if is_grpo else 1
    micro_batches = int(given.get("steps_per_generation") or 0)
    size = int(given.get("generation_batch_size") or batch * (micro_batches or plan.accumulation))
    if size % batch or size % generations or (micro_batches and size != batch * micro_batches):
        raise ScheduleError(
            f"ms-swift would refuse a round of {size} generations. It must be steps_per_generation x ranks "
            f"({processes}) x batch ({plan.batch_size}), and a multiple of num_generations ({generations}). "
            "Change one of them, or set --ranks to the run's number of ranks."
        )
    iterations, copies = (int(given.get("num_iterations") or 1), copies) if is_grpo else (1, 1)
    groups = Groups(rows, size // generations, generations, size // batch * copies, iterations, copies)
    return dataclasses.replace(plan, ranks=processes, accumulation=plan.accumulation * copies).in_groups(groups)


def _megatron_plan(config: Config, samples: int | None, ranks: int, every: float | None) -> MegatronPlan:
    def number(name: str, default: int) -> int:
        return int(config.get(name) or default)  # ms-swift takes a number in quotes too

    for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"):
        ranks = max(ranks // number(name, 1), 1)
    each_epoch = config.get("save_strategy") == "epoch"
    batches = number("micro_batch_size", 1), number("global_batch_size", 16)
    save_steps = None if each_epoch else number("save_steps", 500)
    plan = MegatronPlan(samples, ranks, *batches, number("train_iters", 0), save_steps, each_epoch, every)
    if samples and (epochs := number("num_train_epochs", 0)):
        return dataclasses.replace(plan, total_steps=plan.epoch_samples * epochs // plan.step_samples)
    return plan


def _trainer_orders(args: Any, given: Config, dataset: Dataset) -> EpochOrders | str:
    """Return a function that yields each epoch's order under a Trainer, or the reason why it is not known."""
    kind, training = given.get("rlhf_type"), args.training_args
    if int(given.get("sequence_parallel_size") or 1) > 1:
        return "the sampler of sequence parallelism needs its ranks"
    if kind in _WITH_THE_TRAINERS_SAMPLER:
        return trainer_orders(training, len(dataset), shuffles=True)
    if kind not in (None, "dpo"):
        return f"rlhf_type {kind} generates its answers, whose tokens are not counted here"
    is_grouped = getattr(training, "group_by_length", False)
    grouping = {"group_by_length": True, "lengths": list(dataset["lengths"])} if is_grouped else {}

    def orders(plan: AnyPlan) -> Iterator[Order]:
        shuffles, size = training.train_dataloader_shuffle, len(dataset)
        sampler_class = swift_module("shard").BatchSamplerShard
        sampler = sampler_class(size, plan.batch_size, shuffles, False, training.data_seed, **grouping)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield np.array(swift_sharding(sampler, size).order(OrderSpec(Geometry(plan.ranks, plan.batch_size, 1))))

    return orders


def _megatron_orders(args: Any, given: Config, dataset: Dataset) -> EpochOrders | str:
    """Return a function that yields each epoch's order in Megatron-SWIFT, or the reason why it is not known."""
    if is_version_3() or given.get("rlhf_type") in ("grpo", "gkd"):
        return "this loop has a sampler of its own"
    # Run alone, since its package cannot be imported without CUDA.
    file = Path(packages.module("swift").__path__[0], "megatron", "trainers", "batch_sampler.py")
    kind = runpy.run_path(str(file))["MegatronPretrainingRandomSampler"]
    options = {
        "data_sharding": parse_boolean(given.get("data_sharding", False)),
        "shuffle": parse_boolean(given.get("train_dataloader_shuffle", True)),
        "group_by_length": parse_boolean(given.get("group_by_length", False)),
        "seed": args.data_seed,
    }

    def orders(plan: AnyPlan) -> Iterator[Order]:
        size, ranks = len(dataset), plan.ranks
        samplers = [kind(dataset, size, 0, plan.batch_size, rank, ranks, **options) for rank in range(ranks)]
        endless = [itertools.chain.from_iterable(itertools.repeat(sampler)) for sampler in samplers]
        rounds = zip(*endless, strict=False)
        while True:
            yield np.array(list(itertools.islice(rounds, size // (ranks * plan.batch_size)))).ravel()

    return orders

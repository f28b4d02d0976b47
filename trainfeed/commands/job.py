"""Reads a training config, and defines the `Job` that an adapter loads from it."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
import yaml
from filelock import FileLock

from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.loss_rules import LossArguments, syncs_every_micro_batch
from trainfeed.errors import TrainfeedError
from trainfeed.loader.fillers import Batch, Sample
from trainfeed.rows.row_ids import SampleRowIds, has_ids
from trainfeed.rows.samples import Samples
from trainfeed.runtime import patching
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import Layout, Order
from trainfeed.schedule.plan import Plan
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from trainfeed.trainer.attachment import FrameworkSession

Config = dict[str, Any]  # as the user wrote it
STREAMED = "a stream's order is not known in advance"


class AnyPlan(Protocol):
    """What the commands need of a plan, whether it is a Trainer's or Megatron's."""

    @property
    def ranks(self) -> int: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def step_samples(self) -> int: ...
    @property
    def total_steps(self) -> int: ...
    def check(self) -> None: ...
    def describe(self) -> list[str]: ...
    def as_dict(self) -> Record: ...


EpochOrders = Callable[[AnyPlan], Iterator[Order]]  # each epoch's samples, over all ranks


@dataclass
class Job:
    """A config with its data loaded, and no model."""

    session: "FrameworkSession"
    datasets: dict[str, Any]  # "train" first, then any for evaluation
    plan: Callable[[int], AnyPlan]  # from the number of ranks
    balance_rules: BalanceRules
    orders: EpochOrders | str  # or why they cannot be known
    reuse_tokens: str | None  # what to set, if training would ignore the tokenized cache even without streaming
    streams: bool  # training would stream, though these datasets are fully loaded
    # Where the collator is what reads a sample's media: reads its images and audio and, if asked, its videos.
    # It returns what the model would get of those videos.
    read_media: Callable[[Sample, bool], Batch] | None = None
    from_disk: bool = False  # the tokens were loaded, so no video has been opened yet
    is_strict: bool = False  # training would end at the first row that fails
    why_no_grouping: str | None = None  # as far as the arguments show
    converted: list[Any] = dataclasses.field(default_factory=list)  # datasets in the framework's format, with row ids

    def __post_init__(self) -> None:
        self.provenance = self.session.framework.provenance

    def samples(self, split: str = "train") -> Samples:
        return self.session.framework.samples(self.datasets[split])

    def row_ids(self, split: str = "train") -> SampleRowIds:
        return self.provenance.row_ids_of(self.samples(split).base, split == "train")


@contextlib.contextmanager
def datasets_given_to(owner: object, name: str) -> Iterator[list[Any]]:
    """Collect the datasets with row ids that a framework's function is called with in the block."""
    found: list[Any] = []

    def collect(original: patching.Original, /, *args: object, **kwargs: object) -> object:
        found.extend(filter(has_ids, args))
        return original(*args, **kwargs)

    with patching.wrapped(owner, name, collect):
        yield found


def trainer_plan(args: Any, settings: Settings, samples: int | None, ranks: int, strided: bool = False) -> Plan:
    """Return the plan of a Trainer with these arguments. `samples` is None for a stream."""
    drop_last = args.dataloader_drop_last if settings.drop_last is None else settings.drop_last
    layout = None if samples is None else Layout(samples, ranks, args.per_device_train_batch_size, drop_last, strided)
    return Plan.of(args, layout, layout.batches if layout else None, ranks, settings.save_every_epochs)


def trainer_orders(args: Any, samples: int, shuffles: bool) -> EpochOrders | str:
    """Return the epoch orders that a Trainer with these `args` would draw, or the reason why they are not known."""
    from accelerate.data_loader import SeedableRandomSampler

    strategy = getattr(args, "train_sampling_strategy", "random")  # from transformers 5
    if not shuffles or strategy == "sequential":
        return lambda _: itertools.repeat(np.arange(samples))
    if strategy != "random" or getattr(args, "group_by_length", False):
        return "batches that are grouped by length are chosen during the run"
    if not args.accelerator_config.use_seedable_sampler:
        return "use_seedable_sampler is off"

    def orders(_: AnyPlan) -> Iterator[Order]:
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = SeedableRandomSampler(range(samples), data_seed=seed)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield np.array(list(sampler))

    return orders


def under_engine(rules: BalanceRules, args: LossArguments, config: Config) -> BalanceRules:
    """Return `rules` adjusted for DeepSpeed or FSDP. Commands load no engine, so this reads the user's config."""
    in_lockstep = bool(config.get("fsdp")) or syncs_every_micro_batch(args, _zero_stage(config.get("deepspeed") or {}))
    return dataclasses.replace(rules, lockstep=rules.lockstep or in_lockstep)


def _zero_stage(deepspeed: Config | str) -> int:
    if isinstance(deepspeed, dict):
        return int(deepspeed.get("zero_optimization", {}).get("stage", 0))
    try:
        return _zero_stage(read_config(Path(deepspeed)))
    except TrainfeedError:  # ms-swift has presets, such as zero2_offload
        named = re.match(r"zero(\d)", deepspeed)
        return int(named[1]) if named else 3


def read_config(path: Path) -> Config:
    """Read a YAML or JSON config."""
    try:
        text = path.read_bytes()
        config = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except OSError as error:
        raise TrainfeedError(f"Cannot read the config {str(path)!r}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise TrainfeedError(f"The config {str(path)!r} cannot be parsed: {error}") from None
    if not isinstance(config, dict):
        raise TrainfeedError(f"The config {str(path)!r} must be a mapping of training arguments.")
    return config


def require_known_extension(path: Path, framework: str) -> None:
    """Refuse a config whose extension the framework does not know: it would take the file's name for a flag."""
    if path.suffix not in (".yaml", ".yml", ".json"):
        raise TrainfeedError(
            f"{framework} does not take {str(path)!r} for a config, because its extension is {path.suffix!r}. "
            "Rename it to end in .yaml or .yml, in lower case."
        )


def framework_of(path: Path) -> Literal["llamafactory", "swift"]:
    """Return the framework that a config is for, judging by how it names its model."""
    config = read_config(path)
    if "model_name_or_path" in config:
        return "llamafactory"
    if {"model", "mcore_model"} & set(config):
        return "swift"
    raise TrainfeedError(
        f"The config {str(path)!r} has neither model_name_or_path (LLaMA-Factory) nor model (ms-swift)."
    )


@contextlib.contextmanager
def framework_errors(config: Path) -> Iterator[None]:
    """Hide the GPUs, keep the framework's prints off standard output, and turn its tracebacks into a message."""
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    for name in ("LLAMAFACTORY_VERBOSITY", "LOG_LEVEL"):
        os.environ.setdefault(name, "ERROR")
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            yield
    except TrainfeedError:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {error}" + (f" ({error.__cause__})" if error.__cause__ else "")
        raise TrainfeedError(f"The framework cannot load {str(config)!r} or its data: {why}") from error


def one_at_a_time(config: Path, needed: bool) -> contextlib.AbstractContextManager[object]:
    """Return a lock, if `needed`, so that one process of a host builds the tokenized cache and the others reuse it."""
    name = hashlib.sha256(os.fsencode(f"{Path.home()} {config.resolve()}")).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir()) / f"trainfeed-{name}.lock") if needed else contextlib.nullcontext()

"""Defines what `tune` needs from a framework: its command, and its names for settings. Defaults suit a Trainer."""

import contextlib
import importlib.util
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from trainfeed.commands.job import Config
from trainfeed.commands.tune.config_text import Change
from trainfeed.commands.tune.records import MOST_STEPS, Facts
from trainfeed.errors import TrainfeedError
from trainfeed.settings import parse_boolean

SAVES_MEMORY, SAVES_TIME = "gradient checkpointing saves memory", "no second forward pass"


@dataclass(frozen=True)
class Knob:
    """A setting that does not change the result. For gradient checkpointing, values go from least memory to most."""

    current: str
    values: dict[str, list[Change]]


@dataclass(frozen=True)
class Offer:
    """A change that may be faster, but changes the data or the result. It is measured, and never applied."""

    name: str
    consequence: str
    changes: list[Change]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def trainer_knobs(
    facts: Facts, checkpointing: dict[str, list[Change]], attention: dict[str, list[Change]], liger_argument: str
) -> dict[str, Knob]:
    """Return the knobs that every framework with a Trainer has."""
    knobs = {
        "recomputation": Knob("on" if facts.recomputation else "off", checkpointing),
        "attention": Knob(str(facts.attention), attention),
    }
    if facts.device != "cpu" and is_installed("liger_kernel") and not facts.options.get(liger_argument):
        knobs["liger"] = Knob("off", {"on": [Change(liger_argument, True, "fused kernels")]})
    return knobs


class TuneAdapter(ABC):
    """Translates the choices of the search into one framework's config keys and commands."""

    name: str
    program: str  # as the user types it
    module: str  # that does the same under `python -m`
    length_limit: str  # the argument
    has_a_trainer = True  # that of transformers

    def __init__(self, config: Config) -> None:
        """`config` includes the overrides of the command line."""
        self.config = config

    @staticmethod
    @abstractmethod
    def overrides(words: list[str]) -> list[Change]:
        """Parse the rest of a command line, which is in the framework's own syntax."""

    @abstractmethod
    def arguments(self) -> list[str]:
        """Return the words of the training command between the program and the config's path."""

    @abstractmethod
    def knobs(self, facts: Facts) -> dict[str, Knob]:
        """Return the settings to search, by name. The batch size and the loader are handled separately."""

    @abstractmethod
    def fast_sampling(self) -> list[Change]:
        """Return the changes that switch fast frame sampling on."""

    @abstractmethod
    def fewer_frames(self, facts: Facts) -> list[Change]:
        """Return the changes that halve the number of frames."""

    @abstractmethod
    def packing(self, facts: Facts) -> list[Change]:
        """Return the changes that switch packing on, or none if that is not possible."""

    def variable(self, name: str) -> str | None:
        """Return an environment variable as the framework's launcher will see it."""
        return os.environ.get(name)

    def is_set(self, name: str) -> bool:
        """Return whether the config sets this argument to true."""
        with contextlib.suppress(ValueError):
            return parse_boolean(self.config.get(name))
        return False

    def refuse_what_cannot_be_tuned(self) -> None:
        if self.is_set("streaming"):
            raise TrainfeedError(
                "A stream's heaviest batch cannot be known, and its rows depend on the loader. Try a copy of the "
                "config with streaming: false, on a part of the data that has the longest rows."
            )
        if self.is_set("use_ray"):
            raise TrainfeedError("A trial cannot see or end the processes that Ray starts. Remove use_ray.")
        if self.is_set("auto_find_batch_size"):
            raise TrainfeedError("auto_find_batch_size would change the batch during a trial. Remove it.")

    def switch_on(self) -> list[Change]:
        """Return the changes that switch trainfeed on, so that the written configs run as the trials did."""
        return []

    def flags_to_switch_on(self) -> str:
        """Return the command-line flags that switch trainfeed on, quoted for a shell."""
        return ""

    def for_a_trial(self, output: Path, is_first: bool) -> list[Change]:
        """Return changes that keep a trial out of the user's files and logs. Later trials reuse the tokenized data."""
        removed = ("resume_from_checkpoint", "logging_dir", "push_to_hub", "eval_on_start")
        return [
            Change("output_dir", str(output)),
            Change("report_to", "none"),
            Change("max_steps", 2 * MOST_STEPS),
            Change("logging_first_step", True),
            *(Change(name, None) for name in removed),
        ]

    def batch(self, size: int, facts: Facts) -> list[Change]:
        """Return the changes that set this batch size and keep the global batch."""
        steps = facts.batch * facts.accumulation // size
        why = "better GPU utilization" if size > facts.batch else "less memory"
        kept = Change("gradient_accumulation_steps", steps, f"still {size * steps} samples per rank and step")
        return [Change("per_device_train_batch_size", size, why), kept]

    def why_batch_matters(self, size: int, facts: Facts) -> str | None:
        """Return why this batch size changes the result. None means the same rows and, to rounding, gradient."""
        left_over = {facts.samples % (facts.ranks * batch) for batch in (size, facts.batch)}
        if facts.weighting == "batches":
            return facts.weighting_why
        if facts.drops_last and len(left_over) > 1:
            return "a different number of rows is dropped at the end of each epoch"
        if facts.weighting == "samples" and left_over != {0}:
            return "the rows of an epoch's last, short batch weigh more than the others"
        return None

    def loader(self, workers: int, prefetch: int, facts: Facts) -> list[Change]:
        """Return the changes that set the loader's workers and prefetch factor."""
        if not workers:
            why = "building a batch is faster than receiving it from a worker"
            return [
                Change("dataloader_num_workers", 0, why),
                Change("dataloader_prefetch_factor", None, "it needs workers"),
                Change("dataloader_persistent_workers", None, "it needs workers"),
            ]
        why = "leaves a CPU core for the training loop" if workers < facts.workers else "less waiting for data"
        return [
            Change("dataloader_num_workers", workers, why),
            Change("dataloader_prefetch_factor", prefetch, "prefetches a full step"),
        ]

    def offers(self, facts: Facts, step_tokens: float) -> list[Offer]:
        """Return the offers that suit this run. `step_tokens` is the mean tokens of a step, over all ranks together."""
        offers = []
        if facts.has_videos and facts.can_sample_fast:
            moves = "Each frame is replaced by the one in its interval that decodes fastest."
            offers.append(Offer("fast sampling", moves, self.fast_sampling()))
        if facts.has_videos:
            offers.append(Offer("half the frames", "The model sees half the frames.", self.fewer_frames(facts)))
        limit, step_samples = facts.options.get(self.length_limit), facts.ranks * facts.batch * facts.accumulation
        fits_two_rows = isinstance(limit, int) and 2 * step_tokens / step_samples <= limit
        if fits_two_rows and limit and not facts.options.get("packing") and (packing := self.packing(facts)):
            packs = max(round(step_tokens / facts.ranks / limit), 1)  # about as many rows in a step as before
            others = "Rows are joined up to the length limit, so each step has different rows."
            offers.append(Offer("packing", others, packing + self.step_of_packs(packs, facts)))
        return offers

    def step_of_packs(self, packs: int, facts: Facts) -> list[Change]:
        """Return the changes that give each rank this many packs in a step."""
        return [Change("per_device_train_batch_size", 1), Change("gradient_accumulation_steps", packs)]

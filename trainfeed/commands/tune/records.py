"""Defines the records that `tune` and its trials send to each other."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainfeed.commands.tune import TRIAL_VARIABLE
from trainfeed.runtime import json_files
from trainfeed.runtime.json_files import Record

SPEC_FILE, EVENTS_FILE = "orders.json", "events.jsonl"
MOST_STEPS = 100  # that a trial takes. Its config asks for more, so that the run never gets to its last save
# Matched against logs and row events. They come from other processes as text, with no type to tell the error by.
NO_MEMORY = re.compile(
    r"out of memory|MemoryError|can(?:'|no)t allocate|unable to allocate|bad_alloc|ALLOC_FAILED|"
    r"exitcode\s*: -9|killed by signal: (?:Killed|Bus error)|insufficient shared memory|can't start new thread",
    re.IGNORECASE,
)

# Where a trial differs from the starting config, by knob. The starting config itself is {}.
Choice = dict[str, int | str]
# check: its loss is compared. heaviest and mixed: the memory's worst cases. timed: the rest.
Role = Literal["check", "heaviest", "mixed", "timed"]
Outcome = Literal["ran", "out of memory", "hung", "crashed", "refused", "out of time"]
# What has equal weight in a step's loss: each token, each sample of a full batch, or only each batch.
Weighting = Literal["tokens", "samples", "batches"]
# Which run of `verify` a trial is. plain: the stock loop with our reader alone, for data that stock cannot read.
Side = Literal["trainfeed", "stock", "plain"]


@dataclass
class TrialSpec:
    """The instructions that `tune` gives to a trial."""

    host_bytes: int  # the machine's free memory before the trial
    cap_bytes: int | None  # on each rank: of its GPU, or else of its process
    least_steps: int  # to time
    least_s: float
    measuring_s: float = 0.0  # for finding the lengths of samples that are encoded only when they are fetched
    heavy: list[int] | None = None  # `Facts.heavy` of an earlier trial on the same data
    yardstick_s: float | None = None  # that of the first trial
    side: Side | None = None  # None in `tune`

    @staticmethod
    def path() -> Path:
        """Return the path of the spec file. This works only in a trial's own processes."""
        return Path(os.environ[TRIAL_VARIABLE])

    @classmethod
    def read(cls) -> "TrialSpec":
        return cls(**(json_files.read(cls.path()) or {})["orders"])


def side_of_verify() -> Side | None:
    """Return which run of `verify` this process belongs to, if any."""
    return TrialSpec.read().side if TRIAL_VARIABLE in os.environ else None


@dataclass
class Facts:
    """The actual setup of a run, after the framework has filled in its defaults."""

    device: str
    ranks: int  # that take different batches
    processes: int
    batch: int
    accumulation: int
    samples: int
    drops_last: bool
    weighting: Weighting
    weighting_why: str  # completes "because ..."
    workers: int
    prefetch: int | None
    most_workers: int
    attention: str | None
    recomputation: str | None
    has_videos: bool
    can_sample_fast: bool  # our reader is on, and samples exactly
    has_dropout: bool
    is_half_precision: bool
    heavy: list[int]  # one rank's step of the heaviest samples, the heaviest first, and then the lightest sample
    heaviest_rows: str  # named for the user
    unmeasured: int = 0  # samples whose lengths there was no time to find
    yardstick_s: float = 1.0  # the reading to which all times are scaled
    experts: int = 0
    missing_kernels: list[str] = field(default_factory=list)
    options: Record = field(default_factory=dict)  # the framework's arguments, as in run.json
    grouping_saves: str | None = None  # what `group_by_video` would save, in words


@dataclass
class Step:
    """The measurements of one optimizer step."""

    number: int
    role: Role
    seconds: float
    wait_s: float  # for data, on the rank that waited longest
    build_s: float  # that one rank's loader spent on it, over all its workers
    rows: int
    rows_digest: str
    tokens: int
    slowness: float = 1.0  # of the core, by the yardstick. The three times have been divided by it
    filled_cache: bool = False  # it put frames in the frame cache, so it would be quicker another time


@dataclass
class Gauge:
    """The peak use of one kind of memory, and its limit."""

    name: str
    used: int  # bytes
    limit: int

    @property
    def share(self) -> float:
        return self.used / max(self.limit, 1)


@dataclass
class Trial:
    """One short run of a config, and all that it measured."""

    choice: Choice
    outcome: Outcome = "crashed"
    detail: str = ""  # why it did not run to its end
    number: int = 0
    seconds: float = 0.0  # from its launch to its end
    longest_silence_s: float = 0.0
    facts: Facts | None = None
    steps: list[Step] = field(default_factory=list)
    memory: Gauge | None = None  # the fullest kind, on the fullest rank
    loss: float | None = None  # of the first step, without dropout
    gradient_norm: float | None = None
    doing: str = ""  # as it last said, such as "in step 2"

    @property
    def timed(self) -> list[Step]:
        return [step for step in self.steps if step.role == "timed"]

    @classmethod
    def from_record(cls, record: Record) -> "Trial":
        facts, memory, steps = record["facts"], record["memory"], [Step(**step) for step in record["steps"]]
        parts = {"facts": facts and Facts(**facts), "memory": memory and Gauge(**memory), "steps": steps}
        return cls(**{**record, **parts})

"""`trainfeed check`: lists every row that training would lose or change, and prints the plan."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from trainfeed.balance.balancer import Balance, Balancer
from trainfeed.balance.lengths import FAILED, Lengths
from trainfeed.commands.heaviest import Heaviest, heaviest_batch
from trainfeed.commands.job import AnyPlan, Job
from trainfeed.commands.survey import survey, why_training_stops
from trainfeed.errors import TrainfeedError
from trainfeed.reading.recording import Purpose
from trainfeed.rows.events import NO_RATE, NOT_TRAINED, RowEvent
from trainfeed.rows.ledger import line_of
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import FORMAT_VERSION, Record
from trainfeed.schedule.plan import Plan


@dataclass(frozen=True)
class LengthSpread:
    """The percentiles of some lengths, in seconds or in tokens."""

    min: float
    median: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, parts: Sequence[ArrayLike]) -> "LengthSpread | None":
        values = np.concatenate([np.empty(0), *parts])
        if not len(values):
            return None
        return cls(*(round(float(value), 2) for value in np.percentile(values, [0, 50, 90, 99, 100])))

    def describe(self, spell: Callable[[float], str]) -> str:
        return ", ".join(f"{name} {spell(value)}" for name, value in asdict(self).items())


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`."""

    catalog: RowCatalog
    rows_in_files: int
    events: list[RowEvent]  # in the order of the files
    plan: Record  # as a run records it, or else why it is refused
    plan_text: list[str]
    stop: str | None  # why these rows would end the run
    video_seconds: LengthSpread | None
    tokens: LengthSpread | None
    heaviest: Heaviest | None

    @property
    def unusable_rows(self) -> int:
        return len({event.row for event in self.events if event.action in NOT_TRAINED})

    @property
    def ok(self) -> bool:
        return not self.unusable_rows and "refused" not in self.plan

    def as_json(self) -> Record:
        """Return what `--json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "rows_in_files": self.rows_in_files,
            "unusable_rows": self.unusable_rows,
            "stop": self.stop,
            "rows": [{**line_of(self.catalog, event), "text": self.catalog.describe(event)} for event in self.events],
            "plan": {**self.plan, "text": self.plan_text},
            "video_seconds": asdict(self.video_seconds) if self.video_seconds else None,
            "tokens": asdict(self.tokens) if self.tokens else None,
            "heaviest_batch": self.heaviest.as_dict() if self.heaviest else None,
        }

    def _describe_events(self) -> list[str]:
        """List only the first row with no frame rate: all rows may lack one, which would hide the bad rows."""
        without_rate = [event for event in self.events if event.reason == NO_RATE]
        listed = [event for event in self.events if event.reason != NO_RATE] + without_rate[:1]
        lines = [f"{event.action}: {self.catalog.describe(event)}" for event in listed]
        if len(without_rate) > 1:
            lines.append(f"  The same applies to {len(without_rate) - 1:,} more. Use --json to list them.")
        return lines

    def describe(self) -> list[str]:
        """Return the lines to print."""
        lines = self._describe_events()
        lines += ["Plan", *(f"  {line}" for line in self.plan_text)]
        if self.video_seconds:
            lines.append(f"Video length: {self.video_seconds.describe(seconds)}")
        if self.tokens:
            lines.append(f"Tokens per sample: {self.tokens.describe('{:,.0f}'.format)}")
        if self.heaviest:
            lines += self.heaviest.describe()
        if self.unusable_rows:
            lines.append(f"{count(self.unusable_rows, 'row')} would not be trained.")
        else:
            lines.append("Every row can be used.")
        if self.stop:
            lines.append(self.stop)
        return lines


def check(job: Job, ranks: int, deep: bool) -> CheckResult:
    """Build every sample as training would, and return what happened. Only with `deep` are frames decoded."""
    provenance, train = job.provenance, job.samples()
    summary = provenance.summarize(job.row_ids())
    purpose: Purpose = "train" if deep else "count"
    events, tokens, durations = list(provenance.events), [], []
    stop, by_sample = None, dict[int, int]()
    for name, dataset in job.datasets.items():
        for seen in survey(job, name, range(len(dataset)), purpose, deep or job.from_disk, f"Checking {name}"):
            events += seen.events
            tokens.append(np.array(seen.tokens, np.int32))
            if name == "train":
                by_sample.update(zip(seen.usable, seen.tokens, strict=True))
            durations.append(np.array(seen.seconds, np.float32))
            if seen.fatal and stop is None:
                stop = f"Training will stop: {seen.fatal[0]}"
    # A video's damage can be seen twice, with a better count the second time.
    distinct = {(event.row, event.action, event.reason, event.media): event for event in events}.values()
    found = sorted(distinct, key=lambda event: event.row or 0)

    lengths = Lengths(job.session, World(), train, job.row_ids(), job.session.framework.lengths_key())
    lengths.learn({index: by_sample.get(index, FAILED) for index in range(len(train.dataset))})
    plan, steps, heaviest = _plan(job, ranks, lengths, by_sample)
    media = train.describe_media(job.row_ids())
    return CheckResult(
        provenance.catalog,
        summary.in_files,
        found,
        plan,
        summary.describe(len(train.dataset)) + media + steps,
        stop or why_training_stops(job, found),
        LengthSpread.of(durations) or LengthSpread.of(provenance.video_seconds),
        LengthSpread.of(tokens),
        heaviest,
    )


def _plan(job: Job, ranks: int, lengths: Lengths, usable: dict[int, int]) -> tuple[Record, list[str], Heaviest | None]:
    try:
        plan = job.plan(ranks)
        plan.check()
        balance, balancer = _balancing(job, plan, lengths)
    except TrainfeedError as error:
        return {"refused": str(error)}, [str(error)], None
    tokens = np.array([usable.get(index, 0) for index in range(len(lengths.tokens))], np.int64)
    heaviest = heaviest_batch(job, plan, tokens, balancer)
    return {**plan.as_dict(), "balance": balance.as_dict()}, plan.describe() + balance.describe(), heaviest


def _balancing(job: Job, plan: AnyPlan, lengths: Lengths) -> tuple[Balance, Balancer | None]:
    """Return how the run would balance, forecast from a fixed shuffle, and its balancer. Raise what the run would."""
    settings, samples = job.session.settings, job.samples()
    if not isinstance(plan, Plan):
        return Balance.ruled_out(settings, job.balance_rules.why, samples.has_media), None
    balance = Balance.decide(settings, job.balance_rules, plan, samples.has_media)
    if not balance.is_on:
        return balance, None
    balancer = Balancer(balance.rules, plan, lengths, samples.modalities(), World())
    order = np.random.default_rng(0).permutation(len(lengths.tokens))
    return replace(balance, forecast=balancer.forecast(order)), balancer

"""Finds every row that training would lose or change, the plan, and the heaviest batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.markup import escape

from trainfeed.balance.arrange import BalanceRules, Numbers, batch_tokens
from trainfeed.balance.balancer import Balance, Balancer
from trainfeed.balance.lengths import FAILED, Lengths
from trainfeed.commands.check import findings, output, remarks
from trainfeed.commands.job import AnyPlan, EpochOrders, Job
from trainfeed.commands.survey import survey, why_training_stops
from trainfeed.errors import TrainfeedError
from trainfeed.grouping.grouper import Grouping
from trainfeed.loader import metadata
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Batch, Sample
from trainfeed.loader.sampler import BatchSlot
from trainfeed.reading.recording import Purpose
from trainfeed.rows.events import LEFT_OUT, NOT_TRAINED, RowEvent
from trainfeed.rows.ledger import line_of
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import FORMAT_VERSION, Record
from trainfeed.schedule.layout import EMPTY, Grid, Layout, Order, ceil_div
from trainfeed.schedule.plan import Plan

MOST_EPOCHS = 100
_SCREEN_LINES, _HEAVIEST_BATCH_LINES = 40, 5
Spread = dict[str, float]  # of some lengths, in seconds or in tokens
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def _spread(parts: Sequence[ArrayLike]) -> Spread | None:
    """Return the percentiles of all the values in `parts`, or None if there are none."""
    if not len(values := np.concatenate([np.empty(0), *parts])):
        return None
    return {name: round(float(np.percentile(values, at)), 2) for name, at in _PERCENTILES.items()}


def _describe_spread(spread: Spread, format_value: Callable[[float], str]) -> str:
    return ", ".join(f"{name} {format_value(value)}" for name, value in spread.items())


class Heaviest(NamedTuple):
    """The batch with the most tokens, padding included. For a preference pair, the longer sequence counts."""

    tokens: int
    samples: list[int]
    step: int | None = None  # None: the order is not known, and these are the longest samples
    epoch: int | None = None  # from 1
    rank: int | None = None


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`."""

    catalog: RowCatalog
    rows_in_files: int
    events: list[RowEvent]  # in the order of the files
    plan: Record  # as a run records it, or else why it is refused. Its "text" is for people
    stop: str | None  # why these rows would end the run
    video_seconds: Spread | None
    tokens: Spread | None
    heaviest: Record | None
    remarks: list[RowEvent]  # about rows that train as they are
    archives: dict[str, str]  # of each media file with an event that is in one
    written: Record | None  # by --out

    @property
    def lacks_a_copy(self) -> bool:
        return any(copy["refused"] for copy in self.written["copies"]) if self.written else False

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
            "rows": list(map(self._line, self.events)),
            "remarks": list(map(self._line, self.remarks)),
            "out": self.written,
            "plan": self.plan,
            "video_seconds": self.video_seconds,
            "tokens": self.tokens,
            "heaviest_batch": self.heaviest,
        }

    def _line(self, event: RowEvent) -> Record:
        archive = self.archives.get(findings.media_file(event) or "")
        return {**line_of(self.catalog, event), "text": self.catalog.describe(event), "archive": archive}

    def describe(self) -> list[str]:
        """Return the lines to print."""
        lines = ["Plan", *(f"  {line}" for line in self.plan["text"])]
        if self.video_seconds:
            lines.append(f"Video length: {_describe_spread(self.video_seconds, seconds)}")
        if self.tokens:
            lines.append(f"Tokens per sample: {_describe_spread(self.tokens, '{:,.0f}'.format)}")
        if self.heaviest:
            lines += self.heaviest["text"][:_HEAVIEST_BATCH_LINES]
            if len(self.heaviest["text"]) > _HEAVIEST_BATCH_LINES:
                lines.append("  --json lists the rest of it.")
        if saving := self.plan.get("grouping", {}).get("saving"):
            lines.append(saving)
        lost = self.unusable_rows
        lines.append(f"{count(lost, 'row')} would not be trained." if lost else "Every row can be used.")
        if self.stop:
            lines.append(self.stop)
        if self.written:
            lines += output.describe(self.written)
        room = _SCREEN_LINES - findings.height(lines)
        return findings.describe(self.events + self.remarks, self.catalog, self.archives, room) + lines


def check(job: Job, ranks: int, deep: bool, out: Path | None = None) -> CheckResult:
    """Build every sample as training would, and return what happened. Only with `deep` are frames decoded."""
    provenance, train = job.provenance, job.samples()
    summaries = {name: provenance.summarize(job.row_ids(name)) for name in job.datasets}
    summary, left_out = summaries["train"], sum(len(each.asked_for[LEFT_OUT]) for each in summaries.values())
    files = output.Output(out, provenance, job.from_disk) if out else None
    purpose: Purpose = "train" if deep else "count"
    events, tokens, durations = list(provenance.events), [], []
    stop, by_sample = None, dict[int, int]()
    for name, dataset in job.datasets.items():
        title = f"Checking {escape(name)}"
        for seen in survey(job, name, range(len(dataset)), purpose, deep or job.from_disk, title):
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
    members = findings.archive_members(job.session, found)
    return CheckResult(
        provenance.catalog,
        summary.in_files,
        found,
        {**plan, "text": summary.describe(len(train.dataset)) + media + steps},
        stop or why_training_stops(job, found),
        _spread(durations) or _spread(provenance.video_seconds),
        _spread(tokens),
        heaviest,
        remarks.find(job, {event.row for event in found if event.action in NOT_TRAINED}),
        {file: member.holder for file, member in members.items() if member.holder},
        files.write(found, {file: member.name for file, member in members.items()}, left_out) if files else None,
    )


def _plan(job: Job, ranks: int, lengths: Lengths, usable: dict[int, int]) -> tuple[Record, list[str], Record | None]:
    try:
        plan = job.plan(ranks)
        plan.check()
        grouping, balance, balancer = _arrangement(job, plan, lengths)
    except TrainfeedError as error:
        return {"refused": str(error)}, [str(error)], None
    tokens = np.array([usable.get(index, 0) for index in range(len(lengths.tokens))], np.int64)
    heaviest = _heaviest_batch(job, plan, tokens, balancer) if tokens.any() else None
    record = {**plan.as_dict(), "balance": balance.as_dict(), "grouping": grouping.as_dict()}
    return record, plan.describe() + grouping.describe() + balance.describe(), heaviest


def _arrangement(job: Job, plan: AnyPlan, lengths: Lengths) -> tuple[Grouping, Balance, Balancer | None]:
    """Return how the run would group and balance its rows, forecast from a fixed shuffle. Raise what the run would."""
    settings, samples, rules = job.session.settings, job.samples(), job.balance_rules
    if not isinstance(plan, Plan):
        settings.refuse(["group_by_video"], rules.why)
        return Grouping(), Balance.ruled_out(settings, rules.why, samples.has_media), None
    media_tokens = job.session.framework.media_tokens
    grouping = Grouping.decide(settings, job.why_no_grouping, rules, plan, samples, media_tokens, World())
    balance = Balance.decide(settings, grouping.of_passes(rules), plan, samples.has_media)
    if not balance.is_on:
        return grouping, balance, None
    grouper, order = grouping.grouper, np.random.default_rng(0).permutation(len(lengths.tokens))
    balancer = Balancer(balance.rules, plan, lengths, samples.modalities(), World(), grouper.costs if grouper else None)
    order = grouper.order(order, plan.layout) if grouper and plan.layout else order
    return grouping, replace(balance, forecast=balancer.forecast(order)), balancer


def _heaviest_batch(job: Job, plan: AnyPlan, tokens: Numbers, balancer: Balancer | None) -> Record | None:
    """Return what `--json` says of the heaviest batch. `tokens` is by sample, with 0 for an unusable one."""
    if (size := job.session.settings.group_by_video) or isinstance(job.orders, str):
        longest = np.argsort(-tokens, kind="stable")[: plan.batch_size]
        remark = f" at most. Its step is not known, because {job.orders}"
        if size:
            remark = f" at most, plus the text of up to {count(size - 1, 'more row')} for each video (group_by_video)"
        found = Heaviest(int(batch_tokens(tokens[longest], job.balance_rules)), longest.tolist())
    else:
        found, remark = Heaviest(-1, []), ""
        for epoch in _epochs(plan, job.orders, tokens, job.balance_rules):
            if epoch.number == MOST_EPOCHS:
                remark = f", in the first {MOST_EPOCHS} epochs"
                break
            found = epoch.heavier_than(found, balancer)
        remark = f", at step {found.step or 0:,} (epoch {found.epoch}, rank {found.rank}){remark}"
    return _with_contents(job, found, tokens, remark) if found.tokens > 0 else None


def _epochs(plan: AnyPlan, orders: EpochOrders, tokens: Numbers, rules: BalanceRules) -> Iterator["_Epoch"]:
    accumulation = plan.step_samples // (plan.ranks * plan.batch_size)
    if isinstance(plan, Plan) and plan.layout:
        layout, an_epoch = plan.layout, ceil_div(plan.layout.batches, accumulation) * accumulation
    else:  # Megatron's steps run across the ends of epochs
        layout = Layout(len(tokens), plan.ranks, plan.batch_size, drop_last=True)
        an_epoch = layout.batches
    in_all = plan.total_steps * accumulation
    for number, (first, order) in enumerate(zip(range(0, in_all, an_epoch), orders(plan), strict=False)):
        yield _Epoch(number, layout, accumulation, first, min(in_all - first, layout.batches), order, tokens, rules)


@dataclass
class _Epoch:
    """One epoch's batches, on all ranks."""

    number: int  # from 0
    layout: Layout
    accumulation: int
    first_batch: int  # of the run's, counted as if each step were full
    batches: int  # as many as the run reaches
    order: Order
    tokens: Numbers  # by sample
    rules: BalanceRules

    def heavier_than(self, found: Heaviest, balancer: Balancer | None) -> Heaviest:
        """Return this epoch's heaviest batch if it is heavier than `found`, or else `found`. The first wins a tie."""
        positions = self.layout.positions(0, self.batches)
        if balancer:
            self._balance_the_likely(positions, balancer, found.tokens)
        weights = batch_tokens(self._lengths(positions), self.rules)
        batch, rank = map(int, np.unravel_index(weights.argmax(), weights.shape))
        if weights[batch, rank] <= found.tokens:
            return found
        own = positions[batch, rank]
        samples = self.order[own[(own != EMPTY) & (own < len(self.order))]].tolist()
        step = (self.first_batch + batch) // self.accumulation + 1
        return Heaviest(int(weights[batch, rank]), samples, step, self.number + 1, rank)

    def _lengths(self, positions: Grid) -> Grid:
        """Return the tokens at each position. A rank's padding counts as 0: it is left out, or repeats a batch."""
        is_own = (positions != EMPTY) & (positions < len(self.order))
        return np.where(is_own, self.tokens[self.order[positions * is_own]], 0)

    def _balance_the_likely(self, positions: Grid, balancer: Balancer, to_beat: int) -> None:
        """Balance, in place, only the steps that could hold the heaviest batch. Balancing all would take minutes."""
        starts = np.arange(0, len(positions), self.accumulation)
        longest = self._lengths(positions).max(axis=(1, 2))
        bounds = np.maximum.reduceat(longest, starts) * self.layout.batch_size
        best = to_beat, 1  # then minus the start, so that the first wins a tie
        for at in np.argsort(-bounds, kind="stable").tolist():
            start = int(starts[at])
            if (bounds[at], -start) <= best:
                break
            step = slice(start, start + self.accumulation)
            positions[step] = balancer.arranged(positions[step], self.order, self.number)
            best = max(best, (int(batch_tokens(self._lengths(positions[step]), self.rules).max()), -start))


def _with_contents(job: Job, found: Heaviest, tokens: Numbers, remark: str) -> Record:
    """Return `found` as a record, with a description of its rows. This opens their videos, but decodes none."""

    def collate(batch: list[Sample]) -> Batch:
        try:
            return (job.read_media and job.read_media(batch[0], True)) or {}
        except Exception as error:
            if not is_a_bad_row(error):
                raise
            return {}  # in a video that only --deep would have opened

    collator = FaultTolerantCollator(job.session, job.samples(), job.row_ids(), collate, True, True, uint8=True)
    collated = [collator([BatchSlot(index)], "count")[1] for index in found.samples if tokens[index]]
    held = [content for batch in collated for content in batch.contents]
    catalog, rows = job.provenance.catalog, []
    for content in held:
        places = [asdict(catalog.place(trace.row)) for trace in content.rows]
        rows.append({"rows": places, "tokens": content.tokens, "videos": [video._asdict() for video in content.videos]})
    lines = metadata.describe(held, [read for batch in collated for read in batch.reads], catalog)
    text = [f"Heaviest batch: {count(found.tokens, 'token')}{remark}", *(f"  {line}" for line in lines)]
    return {**found._asdict(), "samples": rows, "text": text}

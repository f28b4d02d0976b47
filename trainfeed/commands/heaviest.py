"""Finds the batch of a run that has the most tokens, and the step at which it will come."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainfeed.balance.arrange import BalanceRules, Numbers, batch_tokens
from trainfeed.balance.balancer import Balancer
from trainfeed.commands.job import AnyPlan, EpochOrders, Job
from trainfeed.loader import metadata
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Batch, Sample
from trainfeed.loader.sampler import BatchSlot
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import EMPTY, Grid, Layout, Order, ceil_div
from trainfeed.schedule.plan import Plan

MOST_EPOCHS = 100


@dataclass(frozen=True)
class BatchLocation:
    """When and on which rank a batch is trained."""

    step: int
    epoch: int  # from 1
    rank: int


@dataclass(frozen=True)
class Heaviest:
    """The batch with the most tokens, padding included. For a preference pair, the longer sequence counts."""

    tokens: int
    samples: list[int]
    place: BatchLocation | None  # None: the order is not known, and these are the longest samples
    remark: str = ""
    lines: list[str] = dataclasses.field(default_factory=list)  # of its samples
    rows: list[Record] = dataclasses.field(default_factory=list)

    def describe(self) -> list[str]:
        title = f"Heaviest batch: {count(self.tokens, 'token')}"
        if self.place:
            title += f", at step {self.place.step:,} (epoch {self.place.epoch}, rank {self.place.rank})"
        return [title + self.remark, *(f"  {line}" for line in self.lines)]

    def as_dict(self) -> Record:
        place = dataclasses.asdict(self.place) if self.place else dict.fromkeys(("step", "epoch", "rank"))
        return {"tokens": self.tokens, **place, "samples": self.rows, "text": self.describe()}


def heaviest_batch(job: Job, plan: AnyPlan, tokens: Numbers, balancer: Balancer | None) -> Heaviest | None:
    """Return the heaviest batch, or None if no sample is usable. `tokens` is by sample, with 0 for an unusable one."""
    if not tokens.any():
        return None
    if isinstance(job.orders, str):
        longest = np.argsort(-tokens, kind="stable")[: plan.batch_size]
        remark = f" at most. Its step is not known, because {job.orders}"
        found = Heaviest(int(batch_tokens(tokens[longest], job.balance_rules)), longest.tolist(), None, remark)
    else:
        found = Heaviest(-1, [], None)
        for epoch in _epochs(plan, job.orders, tokens, job.balance_rules):
            if epoch.number == MOST_EPOCHS:
                found = dataclasses.replace(found, remark=f", in the first {MOST_EPOCHS} epochs")
                break
            found = epoch.heavier_than(found, _accumulation(plan), balancer)
    return _with_contents(job, found, tokens) if found.tokens > 0 else None


def _accumulation(plan: AnyPlan) -> int:
    return plan.step_samples // (plan.ranks * plan.batch_size)


def _epochs(plan: AnyPlan, orders: EpochOrders, tokens: Numbers, rules: BalanceRules) -> Iterator["_Epoch"]:
    accumulation = _accumulation(plan)
    if isinstance(plan, Plan) and plan.layout:
        layout, an_epoch = plan.layout, ceil_div(plan.layout.batches, accumulation) * accumulation
    else:  # Megatron's steps run across the ends of epochs
        layout = Layout(len(tokens), plan.ranks, plan.batch_size, drop_last=True)
        an_epoch = layout.batches
    in_all = plan.total_steps * accumulation
    for number, (first, order) in enumerate(zip(range(0, in_all, an_epoch), orders(plan), strict=False)):
        yield _Epoch(number, layout, first, min(in_all - first, layout.batches), order, tokens, rules)


@dataclass
class _Epoch:
    """One epoch's batches, on all ranks."""

    number: int  # from 0
    layout: Layout
    first_batch: int  # of the run's, counted as if each step were full
    batches: int  # as many as the run reaches
    order: Order
    tokens: Numbers  # by sample
    rules: BalanceRules

    def heavier_than(self, found: Heaviest, accumulation: int, balancer: Balancer | None) -> Heaviest:
        """Return this epoch's heaviest batch if it is heavier than `found`, or else `found`. The first wins a tie."""
        positions = self.layout.positions(0, self.batches)
        if balancer:
            self._balance_the_likely(positions, accumulation, balancer, found.tokens)
        weights = batch_tokens(self._lengths(positions), self.rules)
        batch, rank = map(int, np.unravel_index(weights.argmax(), weights.shape))
        if weights[batch, rank] <= found.tokens:
            return found
        own = positions[batch, rank]
        samples = self.order[own[(own != EMPTY) & (own < len(self.order))]].tolist()
        place = BatchLocation((self.first_batch + batch) // accumulation + 1, self.number + 1, rank)
        return Heaviest(int(weights[batch, rank]), samples, place)

    def _lengths(self, positions: Grid) -> Grid:
        """Return the tokens at each position. A rank's padding counts as 0: it is left out, or repeats a batch."""
        is_own = (positions != EMPTY) & (positions < len(self.order))
        return np.where(is_own, self.tokens[self.order[positions * is_own]], 0)

    def _balance_the_likely(self, positions: Grid, accumulation: int, balancer: Balancer, to_beat: int) -> None:
        """Balance, in place, only the steps that could hold the heaviest batch. Balancing all would take minutes."""
        starts = np.arange(0, len(positions), accumulation)
        longest = self._lengths(positions).max(axis=(1, 2))
        bounds = np.maximum.reduceat(longest, starts) * self.layout.batch_size
        best = to_beat, 1  # then minus the start, so that the first wins a tie
        for at in np.argsort(-bounds, kind="stable").tolist():
            start = int(starts[at])
            if (bounds[at], -start) <= best:
                break
            step = slice(start, start + accumulation)
            positions[step] = balancer.arranged(positions[step], self.order, self.number)
            best = max(best, (int(batch_tokens(self._lengths(positions[step]), self.rules).max()), -start))


def _with_contents(job: Job, found: Heaviest, tokens: Numbers) -> Heaviest:
    """Return `found` with a description of its rows. This opens their videos, but decodes none."""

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
    rows = [
        {
            "rows": [dataclasses.asdict(job.provenance.catalog.place(trace.row)) for trace in content.rows],
            "tokens": content.tokens,
            "videos": [video._asdict() for video in content.videos],
        }
        for content in held
    ]
    lines = metadata.describe(held, [read for batch in collated for read in batch.reads], job.provenance.catalog)
    return dataclasses.replace(found, lines=lines, rows=rows)

"""Decides whether `group_by_video` can apply, estimates what it saves, and groups each epoch and step."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balancer
from trainfeed.grouping import keys, passes
from trainfeed.grouping.order import grouped
from trainfeed.grouping.passes import Pass
from trainfeed.rows.samples import Samples
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import EMPTY, Counts, Grid, Layout, Order, done_first
from trainfeed.schedule.plan import Plan
from trainfeed.settings import Settings

STREAMED = "a stream's rows are not known in advance"
NOT_SHARED = "it needs share_prefix, which is off: {}"
_SIZES = (4, 8, 16)  # that an estimate tries
_WORTH_SAYING, _NEARLY = 1.3, 0.85
_STEP_VIDEOS = 8  # that the advice keeps in a step. With 2, a model learned clearly less in each
_SAMPLED_ROWS, _FORECAST_ROWS = 2_000, 20_000
_TEXT_TOKENS = 50  # a guess at what each further row adds to a pass. Only `balance_steps` uses it


class Grouper:
    """Makes each epoch's order, and each step's passes. Every rank computes the same ones."""

    def __init__(self, size: int, row_keys: keys.RowKeys, accumulation: int, lockstep: bool) -> None:
        self.size, self.accumulation, self._keys, self._lockstep = size, accumulation, row_keys, lockstep
        self.keeps_order = False  # `verify` gives an order that is grouped already
        self.may_merge: Callable[[], bool] = lambda: True  # a pass without `share_prefix` would not fit in memory

    def order(self, drawn: Order, layout: Layout, done: int = 0, counts: Counts | None = None) -> Order:
        """Return the framework's order in groups. After a resume, the samples that are `done` come first.

        `counts` says which those are. Without it, they are the first of the framework's order.
        """
        if self.keeps_order:
            return drawn
        group = functools.partial(
            grouped, keys=self._keys.first_video, size=self.size, layout=layout, accumulation=self.accumulation
        )
        if counts is None:
            return group(drawn, done=done)
        unbroken = group(drawn)
        if np.array_equal(np.bincount(unbroken[:done], minlength=len(counts)), counts):
            return unbroken
        return group(done_first(drawn, counts), done=done)

    def passes(
        self, positions: Grid, order: Order, balancer: Balancer | None = None, epoch: int = 0
    ) -> list[list[Pass]]:
        """Return each rank's passes in a step. With a `balancer` they may change ranks, and this is a collective."""
        by_rank = passes.cut(positions, order, self._keys.all_media, self.size, self._lockstep)
        if balancer is None:
            return by_rank
        sources = balancer.sources(positions, order, epoch).T[0].tolist()  # by rank, the flat indices of its passes
        places = [[divmod(source, len(by_rank)) for source in own] for own in sources]
        return [[by_rank[rank][at] for at, rank in own if at < len(by_rank[rank])] for own in places]

    def costs(self, positions: Grid, order: Order, lengths: Grid, media: Grid | None) -> tuple[Grid, Grid | None]:
        """Turn the lengths and kinds of media of a step's slots into those of its passes, as batches of one sample."""
        by_rank, flat = self.passes(positions, order), positions.ravel().tolist()
        length_at = dict(zip(flat, lengths.ravel().tolist(), strict=True))
        media_at = dict(zip(flat, (lengths * 0 if media is None else media).ravel().tolist(), strict=True))
        media_at[EMPTY] = media_at[min(set(flat) - {EMPTY})]  # an empty batch's filler is the step's first sample
        costs, kinds = np.zeros((2, max(map(len, by_rank)), len(by_rank), 1), np.int64)
        for rank, own in enumerate(by_rank):
            for at, groups in enumerate(own):
                for group in groups:
                    longest = max(length_at[member.position] for member in group)
                    costs[at, rank] += max(longest, 1) + _TEXT_TOKENS * (len(group) - 1)
                    kinds[at, rank] |= media_at[group[0].position]
        return costs, kinds if self._lockstep and media is not None else None

    def group_of(self, index: int) -> list[int]:
        """Return a sample, and as many others with its media as a group can hold."""
        alike = np.flatnonzero(self._keys.all_media == self._keys.all_media[index])
        return [index, *alike[alike != index][: self.size - 1].tolist()]

    def forecast(self, layout: Layout) -> tuple[float, float]:
        """Return the rows with a video for each time that one is computed, and a rank's passes in a step."""
        layout = dataclasses.replace(layout, samples=len(self._keys.has_video))
        order = self.order(np.random.default_rng(0).permutation(layout.samples), layout)
        firsts = range(0, layout.batches, self.accumulation)
        firsts = firsts[:: max(layout.samples // _FORECAST_ROWS, 1)]
        steps = [self.passes(layout.positions(first, self.accumulation), order) for first in firsts]
        every_pass = [one for by_rank in steps for own in by_rank for one in own]
        groups = [group for one in every_pass for group in one if EMPTY < group[0].position < len(order)]
        sizes = [len(group) for group in groups if self._keys.has_video[order[group[0].position]]]
        return float(np.mean(sizes or 1)), len(every_pass) / max(len(steps) * layout.ranks, 1)


@dataclass(frozen=True)
class Grouping:
    """Holds what the plan says about `group_by_video`."""

    grouper: Grouper | None = None  # None if it is off
    rows_per_video: dict[int, float] = field(default_factory=dict)  # by size: the one that is set, or those to try
    passes: float | None = None  # on a rank, in a step
    advised: int | None = None  # a size, if it is off and the saving is worth having

    @classmethod
    def decide(
        cls,
        settings: Settings,
        why_not: str | None,
        rules: BalanceRules,
        plan: Plan,
        samples: Samples | None,
        media_tokens: Mapping[str, int],
        world: World,
    ) -> "Grouping":
        """Switch grouping on if it is asked for, or else estimate what it would save. This is a collective.

        Raises:
            SettingsError: It is asked for, but there is a reason `why_not`, or the loss or the data give one.
        """
        if why_not := why_not or _why_not(rules, plan, samples):
            settings.refuse(["group_by_video"], why_not)
            return cls()
        assert samples and plan.layout
        if not (size := settings.group_by_video):
            estimates = world.broadcast_from_rank0(lambda: _estimates(samples, media_tokens, plan))
            return cls(None, estimates, advised=_advised(estimates, plan))
        row_keys = world.broadcast_from_rank0(lambda: keys.keys_of(samples.base, media_tokens))
        grouper = Grouper(size, row_keys, plan.accumulation, rules.lockstep)
        rows_per_video, passes = grouper.forecast(plan.layout)
        return cls(grouper, {size: round(rows_per_video, 2)}, round(passes, 2))

    def of_passes(self, rules: BalanceRules) -> BalanceRules:
        """Return what `balance_steps` may move. Rows keep their weights wherever their pass runs."""
        if self.grouper is None:
            return rules
        return dataclasses.replace(rules, moves="batches", why="group_by_video keeps each forward pass together")

    def describe(self) -> list[str]:
        """Return the lines that the plan prints."""
        if self.grouper is None:
            return []
        if not self.grouper.may_merge():
            return ["group_by_video keeps its order, but merges no batches, because share_prefix is off"]
        size, batches = self.grouper.size, self.grouper.accumulation
        return [
            f"group_by_video is on: up to {size} rows share a video, which is computed once for "
            f"{self.rows_per_video[size]:.1f} rows on average",
            f"a rank's forward passes in a step: {self.passes:.1f} on average, in place of {batches}",
        ]

    def describe_saving(self) -> str | None:
        """Return what the setting would save, for a command to print. None if it is on, or would save little."""
        if not self.advised:
            return None
        savings = ", ".join(f"{rows:.1f} times with {size}" for size, rows in self.rows_per_video.items())
        return (
            f"Rows share their videos. With group_by_video, an epoch would compute fewer videos: {savings}. "
            f"It needs share_prefix, and changes the order, so start with {self.advised} and compare validation losses."
        )

    def as_dict(self) -> Record:
        size = self.grouper.size if self.grouper else self.advised
        rows = self.rows_per_video[size] if size else None
        saving = self.describe_saving()
        return {"on": bool(self.grouper), "size": size, "rows_per_video": rows, "passes": self.passes, "saving": saving}


def _why_not(rules: BalanceRules, plan: Plan, samples: Samples | None) -> str | None:
    if plan.batches is None:
        return STREAMED
    if plan.layout is None or samples is None:
        return "trainfeed cannot see how this loader shares rows among the ranks"
    if rules.moves != "samples" and rules.term is None:
        return rules.why
    if samples.packed or any(name.endswith("position_ids") for name in getattr(samples.base, "column_names", ())):
        return "the rows are packed"
    if not samples.has_videos:
        return "no row has a video in a column named videos"
    return None if keys.has_text(samples.base) else "no column, such as messages, shows what comes before a video"


def _estimates(samples: Samples, media_tokens: Mapping[str, int], plan: Plan) -> dict[int, float]:
    """Return the rows for each computed video at a few sizes, from a sample of the videos."""
    share = plan.batch_size * plan.accumulation
    if share == 1:
        return {}
    try:
        row_keys = keys.sampled_keys(samples.base, media_tokens, _SAMPLED_ROWS)
    except Exception:  # advice must not end a run
        return {}
    layout, sizes = Layout(0, 1, plan.batch_size, drop_last=False), sorted({min(size, share) for size in _SIZES})
    return {size: round(Grouper(size, row_keys, plan.accumulation, False).forecast(layout)[0], 2) for size in sizes}


def _advised(estimates: dict[int, float], plan: Plan) -> int | None:
    """Return the smallest size that gives nearly all of the saving, of those that leave a step enough videos."""
    largest = max(plan.step_samples // _STEP_VIDEOS, _SIZES[0])
    worthwhile = {size: rows for size, rows in estimates.items() if size <= largest and rows >= _WORTH_SAYING}
    return min((size for size, rows in worthwhile.items() if rows >= _NEARLY * max(worthwhile.values())), default=None)

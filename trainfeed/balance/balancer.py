"""Decides whether `balance_steps` is on, estimates what it saves, and arranges each step."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainfeed.balance.arrange import BalanceRules, Numbers, arrange, cost
from trainfeed.balance.lengths import Lengths
from trainfeed.runtime import console
from trainfeed.runtime.console import count
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import EMPTY, Grid, Order
from trainfeed.schedule.plan import Plan
from trainfeed.settings import Settings

# Lazily encoded samples are measured ahead of training, in short stretches of time. The first is before step 1.
LONGEST_STRETCH_S = 20.0
SHORTEST_STRETCH_S = 5.0
MOST_TIME_SHARE = 0.05  # of the run's time, for all the later stretches
_FORECAST_STEPS = 200
# Turns the lengths and kinds of media at a step's positions into those of the larger units that may move.
Merge = Callable[[Grid, Order, Grid, Grid | None], tuple[Grid, Grid | None]]


@dataclass(frozen=True)
class Forecast:
    """Holds the padded tokens that the first steps wait for, before and after balancing."""

    steps: int
    before: int
    after: int

    @property
    def saved(self) -> float:
        """Return the share of those tokens that balancing saves."""
        return 1 - self.after / self.before


@dataclass(frozen=True)
class Balance:
    """Holds what the plan says about `balance_steps`."""

    rules: BalanceRules
    is_shown: bool  # false for a text-only run that does not use the setting: the plan then says nothing about it
    forecast: Forecast | None = None
    would_help: bool = False  # it is off, though the loss allows it and an arrangement could be faster

    @classmethod
    def decide(cls, settings: Settings, rules: BalanceRules, plan: Plan, has_media: bool) -> "Balance":
        """Decide whether to balance. Raise SettingsError if it is asked for, but is not exact or cannot work."""
        asked = settings.balance_steps
        if plan.batches is None:
            return cls.ruled_out(settings, "a stream's samples are not known in advance", False)
        if plan.layout is None:
            why = "trainfeed cannot see how this loader shares rows among the ranks"
            return cls.ruled_out(settings, why, has_media)
        if rules.moves == "nothing":
            return cls.ruled_out(settings, rules.why, has_media)
        is_shown, why_no_gain = has_media or asked is not None, _why_no_gain(rules, plan)
        if asked is False or not (asked or has_media):
            why = "it is set to false" if asked is False else "no row has media"
            return cls(BalanceRules("nothing", why), is_shown, would_help=why_no_gain is None)
        return cls(BalanceRules("nothing", why_no_gain) if why_no_gain else rules, is_shown)

    @classmethod
    def ruled_out(cls, settings: Settings, why: str, has_media: bool) -> "Balance":
        """Return that balancing is off because of `why`. Raise SettingsError if the user asked for it."""
        settings.refuse(["balance_steps"], why)
        return cls(BalanceRules("nothing", why), has_media)

    @property
    def is_on(self) -> bool:
        return self.rules.moves != "nothing"

    def describe(self) -> list[str]:
        """Return the lines that the plan prints."""
        rules, forecast = self.rules, self.forecast
        if not self.is_on:
            return [f"balance_steps is off, because {rules.why}"] if self.is_shown else []
        moved = "samples" if rules.moves == "samples" else "whole batches"
        within = "a step" if rules.crosses_ranks else "each rank's share of a step"
        lines = [f"balance_steps is on: {moved} move within {within}, because {rules.why}"]
        if forecast is None:
            return [*lines, "what it saves is not known, since too few samples have been measured"]
        when = "in every micro-batch" if rules.lockstep else "once a step"
        saving = f"it saves {forecast.saved:.0%} of the padded tokens that a step waits for"
        return [*lines, f"{saving}, over {count(forecast.steps, 'step')}, with ranks that synchronize {when}"]

    def as_dict(self) -> Record:
        saved = round(self.forecast.saved, 4) if self.forecast else None
        rules = {name: value for name, value in vars(self.rules).items() if name != "term"}
        return {"on": self.is_on, **rules, "saved": saved, "would_help": self.would_help}


def _why_no_gain(rules: BalanceRules, plan: Plan) -> str | None:
    ranks = plan.ranks if rules.crosses_ranks else 1
    if rules.moves == "samples" and plan.batch_size > 1 and ranks * plan.accumulation > 1:
        return None
    if plan.ranks > 1 and plan.accumulation > 1 and (rules.lockstep or rules.crosses_ranks):
        return None
    if rules.crosses_ranks and (plan.batch_size == 1 or rules.moves == "samples"):
        return "every arrangement of such a step takes the same time"
    return f"{rules.why}, and no arrangement that this allows is faster"


class Balancer:
    """Arranges each step. Every rank computes the same arrangement from the same lengths, and takes its own part."""

    def __init__(
        self,
        rules: BalanceRules,
        plan: Plan,
        lengths: Lengths,
        modalities: Numbers | None,
        world: World,
        merge: Merge | None = None,
    ) -> None:
        assert plan.layout is not None
        self._modalities, self._merge = modalities, merge
        self.accumulation = plan.accumulation
        self._rules, self._plan, self._layout, self._lengths, self._world = rules, plan, plan.layout, lengths, world
        self._time_share = 0.0  # the share of the run's time that measuring may take
        self._began = time.monotonic()
        self._spent_s = 0.0

    def begin(self, order: Order, epoch: int, done: int, measures_later: bool) -> Forecast | None:
        """Measure the first samples from where the run starts, and return the forecast. All ranks must call this."""
        if self._lengths.is_lazy:
            self._measure(self._ahead(order, epoch, done), LONGEST_STRETCH_S)
        forecast = self._world.broadcast_from_rank0(lambda: self.forecast(order, done))
        if measures_later:  # measuring must not cost what the arrangement saves
            self._time_share = min(MOST_TIME_SHARE, forecast.saved / 2) if forecast else MOST_TIME_SHARE
        self._began, self._spent_s = time.monotonic(), 0.0
        return forecast

    def forecast(self, order: Order, done: int = 0) -> Forecast | None:
        """Estimate the saving in the steps after the first `done` samples, as far as they have been measured."""
        steps = before = after = 0
        first_batch = done // self._plan.step_samples * self.accumulation
        for batch in range(first_batch, self._layout.batches, self.accumulation)[:_FORECAST_STEPS]:
            positions = self._layout.positions(batch, self.accumulation, done)
            if self._first_untried(positions, order) is not None:
                break
            lengths, media = self._weigh(positions, order)
            slots = arrange(lengths, self._rules, media)
            steps += 1
            before += cost(lengths, self._rules)[0]
            after += cost(lengths.ravel()[slots], self._rules)[0]
        return Forecast(steps, before, after) if steps else None

    def arranged(self, positions: Grid, order: Order, epoch: int) -> Grid:
        """Return a step's positions in balanced order. All ranks must call this, since it may measure more samples."""
        return positions.ravel()[self.sources(positions, order, epoch)]

    def sources(self, positions: Grid, order: Order, epoch: int) -> Grid:
        """Return, for each slot or merged unit, the flat index of the one that takes its place (a collective)."""
        if self._time_share and (first := self._first_untried(positions, order)) is not None:
            seconds = self._world.broadcast_from_rank0(self._seconds_earned)
            if seconds >= SHORTEST_STRETCH_S:
                self._measure(self._ahead(order, epoch, first), min(seconds, LONGEST_STRETCH_S))
        lengths, media = self._weigh(positions, order)
        return arrange(lengths, self._rules, media)

    def _weigh(self, positions: Grid, order: Order) -> tuple[Grid, Grid | None]:
        lengths, media = self._lengths_at(positions, order), self._media_at(positions, order)
        return self._merge(positions, order, lengths, media) if self._merge else (lengths, media)

    def _media_at(self, positions: Grid, order: Order) -> Grid | None:
        if self._modalities is None:
            return None
        is_filled = positions != EMPTY
        media = np.where(is_filled, self._modalities[order[positions % len(order)]], 0)
        # If a resume leaves a batch empty, the batch sampler gives it the step's first sample as a filler.
        media[~is_filled.any(axis=-1)] = self._modalities[order[positions[is_filled].min()]]
        return media

    def _lengths_at(self, positions: Grid, order: Order) -> Grid:
        lengths, is_filled = np.zeros(positions.shape, np.int64), positions != EMPTY
        lengths[is_filled] = self._lengths.estimates(order[positions[is_filled] % len(order)])
        return lengths

    def _first_untried(self, positions: Grid, order: Order) -> int | None:
        """Return the step's first position if one of its samples has not been measured yet, or else None."""
        own = positions[(positions != EMPTY) & (positions < len(order))]
        return int(own.min()) if len(self._lengths.untried(order[own])) else None

    def _ahead(self, order: Order, epoch: int, first: int) -> Order:
        """Return the samples from position `first` to the end of the epoch, or of the run."""
        plan = self._plan
        steps = plan.total_steps - plan.step_offset - epoch * (plan.steps_per_epoch or 0)
        return order[first : max(steps, 0) * plan.step_samples]

    def _seconds_earned(self) -> float:
        return self._time_share * (time.monotonic() - self._began) - self._spent_s

    def _measure(self, indices: Order, seconds: float) -> None:
        started = time.monotonic()
        measured = self._lengths.measure(indices, seconds)
        spent_s = time.monotonic() - started
        self._spent_s += spent_s
        if measured:
            left = len(self._lengths.untried(indices))
            later = f"; {left:,} more will be measured during training" if left else ""
            console.say(f"balance_steps measured {count(measured, 'sample')} in {console.seconds(spent_s)}{later}.")

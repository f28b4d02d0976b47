"""Chooses each trial: `Space` lists the configs, `Standings` ranks the trials so far, and `Search` picks the next.

It starts no process and reads no clock, so a resume can replay it.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from trainfeed.commands.tune import compare
from trainfeed.commands.tune.adapter import Offer, TuneAdapter
from trainfeed.commands.tune.config_text import Change
from trainfeed.commands.tune.records import Choice, Facts, Trial
from trainfeed.report.rules.hardware import UNFUSED
from trainfeed.schedule.layout import ceil_div

BATCH, CHECKPOINTING, WORKERS, QUEUE, OFFER = "batch", "recomputation", "workers", "steps queued", "offer"
_LEAST_BATCH_RATIO = 1.5  # times the batch size below
FAST_MARGIN = 0.10  # of the memory, left free on the heaviest batch: a long run fragments it
_READING_ERROR = 0.01
_DATA_BOUND = 0.10  # of the time, spent waiting
_MOST_GAIN_WITHOUT_CHECKPOINTING = 1.6
_CLEAR_GAIN = 1.25  # a smaller gain is measured a second time
_UNSTEADY = 0.05  # of scatter. Where steps vary that much, so do whole trials
_MOST_SLOWDOWN_BY_CHANCE = 2.5  # times as slow, in a trial that had to share the machine


class Space:
    """The search space: batch sizes, knobs, loader settings and offers."""

    def __init__(self, adapter: TuneAdapter, facts: Facts) -> None:
        """Build the space from the `facts` of the starting config."""
        self.facts, self._adapter = facts, adapter
        self.knobs = adapter.knobs(facts)
        self.offers: dict[str, Offer] = {}
        self._start: Choice = {BATCH: facts.batch, **{name: knob.current for name, knob in self.knobs.items()}}

    def batches(self, any_result: bool) -> list[int]:
        """Return the batch sizes that keep the global batch, in rising order, and far enough apart to differ."""
        start, total = self.facts.batch, self.facts.batch * self.facts.accumulation
        sizes: list[int] = []
        for size in range(1, total + 1):
            is_allowed = total % size == 0 and (any_result or not self.why_batch_matters(size))
            if is_allowed and (not sizes or size == start or size >= _LEAST_BATCH_RATIO * sizes[-1]):
                sizes.append(size)
        return sizes

    def why_batch_matters(self, size: int) -> str | None:
        """Return why this batch size changes the result, or None if it does not."""
        return None if size == self.facts.batch else self._adapter.why_batch_matters(size, self.facts)

    def find_offers(self, step_tokens: float) -> None:
        self.offers = {offer.name: offer for offer in self._adapter.offers(self.facts, step_tokens)}

    def batch_of(self, choice: Choice) -> int:
        return int(choice.get(BATCH, self.facts.batch))

    def memory_level(self, choice: Choice) -> int:
        """Return the index of the choice's gradient checkpointing mode. Mode 0 needs the least memory."""
        knob = self.knobs[CHECKPOINTING]
        return list(knob.values).index(str(choice.get(CHECKPOINTING, knob.current)))

    def moved(self, choice: Choice, moves: Choice) -> Choice:
        """Return `choice` with `moves` applied. Knobs at their starting value are left out, so choices are unique."""
        return {name: value for name, value in {**choice, **moves}.items() if value != self._start.get(name)}

    def changes(self, choice: Choice) -> list[Change]:
        """Return the edits that turn the starting config into this choice."""
        facts, changes = self.facts, []
        if BATCH in choice:
            changes += self._adapter.batch(self.batch_of(choice), facts)
        for name, knob in self.knobs.items():
            if name in choice:
                changes += knob.values[str(choice[name])]
        if WORKERS in choice:
            workers, batches = int(choice[WORKERS]), facts.batch * facts.accumulation // self.batch_of(choice)
            prefetch = max(ceil_div(batches, max(workers, 1)), 2) * int(choice.get(QUEUE, 1))
            changes += self._adapter.loader(workers, prefetch, facts)
        if OFFER in choice:
            changes += self.offers[str(choice[OFFER])].changes
        return changes


def describe(choice: Choice) -> str:
    """Return a short name for a choice."""
    if OFFER in choice:
        return f"the fastest, with {choice[OFFER]}"
    labels = {CHECKPOINTING: "gradient checkpointing"}  # the key itself is stored in trials.json
    return ", ".join(f"{labels.get(name, name)} {value}" for name, value in choice.items()) or "the starting config"


def margin(trial: Trial) -> float:
    """Return the share of the memory that stayed free at the trial's peak."""
    return 1 - trial.memory.share if trial.memory else 0.0


@dataclass
class Standings:
    """The trials so far, and the rules that judge them."""

    space: Space
    safe_margin: float
    any_batch: bool  # the user accepts a batch size that changes the result
    trials: list[Trial] = field(default_factory=list)  # the starting config first

    def latest(self, choice: Choice) -> Trial | None:
        return next((trial for trial in reversed(self.trials) if trial.choice == choice), None)

    @property
    def start(self) -> Trial:
        """Return the starting config's fastest trial, so that a slow moment does not look like a gain for others."""
        measured = (trial for trial in self.trials if not trial.choice and trial.outcome == "ran")
        return next(iter(compare.fastest_first(measured)), self.trials[0])

    def usable(self) -> list[Trial]:
        """Return the fastest trial of each config that could be written, with the fastest config first."""
        failed = [trial.choice for trial in self.trials if trial.choice and self.fault(trial)]
        ran = [trial for trial in self.trials if trial.outcome == "ran" and not self.is_offer(trial.choice)]
        found: list[Trial] = []
        for trial in compare.fastest_first(ran):
            if trial.choice not in failed and all(trial.choice != other.choice for other in found):
                found.append(trial)
        return found

    def is_offer(self, choice: Choice) -> bool:
        """Return whether the choice changes the data or the result in a way that the user has not accepted."""
        reweighs = self.space.why_batch_matters(self.space.batch_of(choice)) is not None
        return OFFER in choice or (reweighs and not self.any_batch)

    def is_too_big(self, trial: Trial) -> bool:
        """Return whether too little memory was left. If the starting config runs, its own margin is always enough."""
        if trial.outcome != "ran":
            return trial.outcome == "out of memory"
        least = min(FAST_MARGIN, self.safe_margin)
        if self.trials[0].outcome == "ran":
            least = min(least, margin(self.trials[0]) - _READING_ERROR)
        return bool(trial.choice) and margin(trial) < least

    def difference(self, trial: Trial) -> str | None:
        """Return how the trial trains differently from the starting config, or from its batch size's first trial.

        The second applies where the batch size is known to change the result.
        """
        space, batch = self.space, self.space.batch_of(trial.choice)
        if OFFER in trial.choice or not trial.choice:
            return None
        if space.why_batch_matters(batch):
            peers = [other for other in self.trials if space.batch_of(other.choice) == batch]
        else:
            same_data = [other for other in self.trials if OFFER not in other.choice]
            peers = [other for other in same_data if not space.why_batch_matters(space.batch_of(other.choice))]
        # A starting config that runs out of memory has logged its first loss, and then only a few steps.
        with_loss = next((other for other in peers if other.loss is not None), trial)
        completed = next((other for other in peers if other.outcome == "ran"), trial)
        return compare.difference(trial, with_loss) or compare.difference(trial, completed)

    def fault(self, trial: Trial) -> str | None:
        """Return why the trial cannot be used, or None if it can."""
        if trial.outcome != "ran":
            return f"{trial.outcome.capitalize()}. {trial.detail}"
        if self.is_too_big(trial):
            return f"It leaves only {max(margin(trial), 0):.0%} of the memory free."
        return self.difference(trial)

    def why_too_big(self, choice: Choice) -> str | None:
        """Return why the choice cannot fit, judging by trials that differ only in batch size and checkpointing."""
        space, batch, level = self.space, self.space.batch_of(choice), self.space.memory_level(choice)
        similar = [trial for trial in self.trials if _others(trial.choice) == _others(choice)]
        for trial in similar:
            needs_less = space.batch_of(trial.choice) <= batch and space.memory_level(trial.choice) <= level
            if needs_less and self.is_too_big(trial):
                return f"It needs more memory than trial {trial.number}, which had too little."
        shares = {
            space.batch_of(trial.choice): 1 - margin(trial)
            for trial in similar
            if trial.outcome == "ran" and space.memory_level(trial.choice) == level
        }
        below = sorted(size for size in shares if size < batch)
        if len(below) < 2:
            return None
        small, large = below[-2:]
        expected = shares[large] + (shares[large] - shares[small]) * (batch - large) / (large - small)
        return f"It would need about {expected:.0%} of the memory." if expected > 1 else None

    def safest(self, fast: Trial) -> Trial:
        """Return the fastest trial that keeps the safe margin, or else the one that comes nearest to it."""
        if margin(fast) >= self.safe_margin:
            return fast
        usable = self.usable()
        with_margin = [trial for trial in usable if margin(trial) >= self.safe_margin]
        if not with_margin:
            return max([fast, *usable], key=margin)
        is_start_as_good = self.start in with_margin and not compare.is_faster(with_margin[0], self.start)
        return self.start if is_start_as_good else with_margin[0]


def _others(choice: Choice) -> Choice:
    return {name: value for name, value in choice.items() if name not in (BATCH, CHECKPOINTING)}


class Search:
    """Searches one knob at a time. `best` and `offers` are always valid, so `measure` may raise to end the search."""

    def __init__(self, standings: Standings, measure: Callable[[Choice], Trial]) -> None:
        """Start from `standings`, which must hold the trial of the starting config."""
        self.standings, self._space, self._measure = standings, standings.space, measure
        self.best = standings.start if standings.start.outcome == "ran" else None
        self.offers: dict[str, Trial] = {}  # by name
        self.skipped: list[tuple[Choice, str]] = []
        self._batches = self._space.batches(standings.any_batch)
        self._checkpointing_modes = list(self._space.knobs[CHECKPOINTING].values)

    def run(self) -> None:
        """Find the fastest config and a safe one, and then measure the offers."""
        self.best = self.best or self._first_that_fits()
        if self.best is None:
            return
        self._space.find_offers(statistics.fmean(step.tokens for step in self.best.timed))
        self._each_knob()
        self._find_safe_config()
        if self._is_unsteady():
            self._rerun_closest()
        self._confirm()
        self._find_safe_config()
        self._measure_offers()

    def _each_knob(self) -> None:
        # Fix the first trial's bottleneck first: no other gain shows while the model waits for data.
        if compare.waiting(self._best) >= _DATA_BOUND:
            self._loader()
        is_unfused = self._space.facts.attention in UNFUSED
        if is_unfused:
            self._kernels()
        self._batch_and_checkpointing()
        settled, was_short_of_memory = self._best, self._is_short_of_memory()
        if not is_unfused:
            self._kernels()
        self._loader()
        if self._best is not settled and was_short_of_memory:  # a fused kernel may have made room
            self._batch_and_checkpointing()

    @property
    def _best(self) -> Trial:
        assert self.best
        return self.best

    def _first_that_fits(self) -> Trial | None:
        """Try the smallest batch with the most gradient checkpointing, and then that with each other kernel."""
        least: Choice = {BATCH: self._batches[0], CHECKPOINTING: self._checkpointing_modes[0]}
        choices = (self._space.moved(least, moves) for moves in ({}, *self._kernel_moves()))
        return next(filter(None, map(self._try, choices)), None)

    def _run(self, choice: Choice) -> Trial:
        self.standings.trials.append(trial := self._measure(choice))
        return trial

    def _try(self, choice: Choice) -> Trial | None:
        """Return the trial of this choice if it is usable. Run it first, unless it has run or cannot fit in memory."""
        trial = self.standings.latest(choice)
        if trial is None and (why := self.standings.why_too_big(choice)):
            if all(choice != known for known, _ in self.skipped):
                self.skipped.append((choice, why))
            return None
        trial = trial or self._run(choice)
        return None if self.standings.fault(trial) else trial

    def _take_if_faster(self, trial: Trial | None) -> bool:
        if trial and compare.is_faster(trial, self._best):
            self.best = trial
            return True
        return False

    def _move(self, moves: Choice) -> bool:
        return self._take_if_faster(self._try(self._space.moved(self._best.choice, moves)))

    def _lacks_memory(self, choice: Choice) -> bool:
        trial = self.standings.latest(choice)
        return self.standings.is_too_big(trial) if trial else self.standings.why_too_big(choice) is not None

    def _is_short_of_memory(self) -> bool:
        return bool(self.skipped) or any(map(self.standings.is_too_big, self.standings.trials))

    def _climb(self, top: Trial, sizes: list[int], on_gain: Callable[[Trial], object]) -> None:
        """Search the batch sizes: go up two at a time while that is faster, and then try the best one's neighbours."""
        strides = [2, 1, -1]
        while strides:
            at = sizes.index(self._space.batch_of(top.choice))
            size = sizes[min(max(at + strides[0], 0), len(sizes) - 1)]
            trial = self._try(self._space.moved(top.choice, {BATCH: size}))
            if trial and compare.is_faster(trial, top):
                top = trial
                on_gain(top)
            else:
                strides.pop(0)

    def _batch_and_checkpointing(self) -> None:
        space = self._space
        self._climb(self._best, self._batches, self._take_if_faster)
        level = space.memory_level(self._best.choice)
        for name in self._checkpointing_modes[level + 1 :]:
            self._checkpoint_less(name)
        # The other way to spend memory: more gradient checkpointing, and a larger batch.
        larger = [size for size in self._batches if size > space.batch_of(self._best.choice)]
        is_unchanged = level == space.memory_level(self._best.choice)
        if level and is_unchanged and larger and self._lacks_memory(space.moved(self._best.choice, {BATCH: larger[0]})):
            moves: Choice = {BATCH: larger[0], CHECKPOINTING: self._checkpointing_modes[level - 1]}
            if trial := self._try(space.moved(self._best.choice, moves)):
                self._take_if_faster(trial)
                self._climb(trial, larger, self._take_if_faster)

    def _checkpoint_less(self, mode: str) -> None:
        """Try less gradient checkpointing at the largest batch that then fits, unless that batch is too slow to win."""
        space, best = self._space, self._best
        for size in reversed([size for size in self._batches if size <= space.batch_of(best.choice)]):
            known = self.standings.latest(space.moved(best.choice, {BATCH: size}))
            if known and known.outcome == "ran" and compare.gain(best, known) > _MOST_GAIN_WITHOUT_CHECKPOINTING:
                return
            choice = space.moved(best.choice, {BATCH: size, CHECKPOINTING: mode})
            self._take_if_faster(self._try(choice))
            if not self._lacks_memory(choice):
                return

    def _kernel_moves(self) -> list[Choice]:
        knobs = self._space.knobs
        return [{name: value} for name in knobs if name != CHECKPOINTING for value in knobs[name].values]

    def _kernels(self) -> None:
        for moves in self._kernel_moves():
            self._move(moves)

    def _loader(self) -> None:
        left_behind: set[int] = set()  # numbers of workers
        facts = self._best.facts
        assert facts
        if facts.workers > facts.most_workers and self._move({WORKERS: facts.most_workers}):  # they crowd the loop
            left_behind.add(facts.workers)
        while compare.waiting(best := self._best) > compare.LEAST_NOISE:
            facts = best.facts
            assert facts
            computing_s = sum(step.seconds - step.wait_s for step in best.timed)
            needed = math.ceil(sum(step.build_s for step in best.timed) / computing_s)
            moves: list[Choice] = []
            if facts.workers and facts.workers * (facts.prefetch or 0) < facts.accumulation and needed <= facts.workers:
                moves.append({WORKERS: facts.workers})  # the queue is shorter than a step
            if facts.workers < facts.most_workers:
                moves.append({WORKERS: min(max(needed, 2 * facts.workers, 1), facts.most_workers)})
            if facts.workers and needed <= facts.workers:  # they keep up on average, so the waits come in bursts
                moves.append({WORKERS: facts.workers, QUEUE: 2} if facts.has_videos else {WORKERS: 0})
            if not any(self._move(move) for move in moves if move[WORKERS] not in left_behind):
                return
            left_behind.add(facts.workers)

    def _is_unsteady(self) -> bool:
        scatters = [compare.scatter(*pair) for pair in itertools.pairwise(self.standings.usable())]
        return bool(scatters) and statistics.median(scatters) > _UNSTEADY

    def _rerun_closest(self) -> None:
        """Run the best config again, and its nearest rival in each knob.

        Other jobs can only slow a trial down, so each config then counts by its faster trial.
        """
        before, rivals = self._best.choice, {}
        for trial in reversed(self.standings.usable()):
            knobs = [name for name in {**before, **trial.choice} if before.get(name) != trial.choice.get(name)]
            if len(knobs) == 1 and compare.gain(self._best, trial) < _MOST_SLOWDOWN_BY_CHANCE:
                rivals[knobs[0]] = trial.choice
        for choice in (*rivals.values(), before):
            self._run(choice)
        usable = self.standings.usable() or [self._best]
        self.best = next((trial for trial in usable if trial.choice == before), usable[0])
        self._take_if_faster(usable[0])
        self._each_knob()  # a slow moment may have stopped a climb. What has run does not run again

    def _confirm(self) -> None:
        """Measure a doubtful gain again: the best of many noisy trials is lucky, and the first one read cold files."""
        standings, best = self.standings, self._best
        if not best.choice or standings.start.outcome != "ran":
            return
        if compare.waiting(standings.start) >= _DATA_BOUND or compare.gain(best, standings.start) < _CLEAR_GAIN:
            self._run({})
        if compare.gain(best, standings.start) < _CLEAR_GAIN:
            best = self._run(best.choice)
        self.best = best if not standings.fault(best) and compare.is_faster(best, standings.start) else standings.start

    def _find_safe_config(self) -> None:
        """Look for a config that keeps the safe margin: try smaller batches, and then more gradient checkpointing."""
        standings, space, choice = self.standings, self._space, self._best.choice
        if margin(self._best) >= standings.safe_margin:
            return
        smaller = [size for size in reversed(self._batches) if size <= space.batch_of(choice)]
        for mode in reversed(self._checkpointing_modes[: space.memory_level(choice) + 1]):
            for size in smaller:
                trial = self._try(space.moved(choice, {BATCH: size, CHECKPOINTING: mode}))
                if trial and margin(trial) >= standings.safe_margin:
                    break

    def _measure_offers(self) -> None:
        sizes = [size for size in self._space.batches(any_result=True) if self.standings.is_offer({BATCH: size})]
        sizes = sorted([*sizes, self._space.batch_of(self._best.choice)])
        self._climb(self._best, sizes, lambda trial: self.offers.update({BATCH: trial}))
        for name in self._space.offers:
            choice = {**self._best.choice, OFFER: name}
            self.offers[name] = self.standings.latest(choice) or self._run(choice)

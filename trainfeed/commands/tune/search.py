"""Chooses each next trial from those before it. It starts no process and reads no clock, so a resume can replay it."""

import math
import statistics
from collections.abc import Callable

from trainfeed.commands.tune import compare
from trainfeed.commands.tune.records import Choice, Trial
from trainfeed.commands.tune.space import BATCH, OFFER, QUEUE, RECOMPUTATION, WORKERS
from trainfeed.commands.tune.standings import Standings, margin

_DATA_BOUND = 0.10  # of the time, spent waiting
_UNFUSED = ("eager", "unfused", "local")
_MOST_FROM_RECOMPUTATION = 1.6  # times as fast, without it
_BEYOND_DOUBT = 1.25  # a smaller gain is measured a second time


class Search:
    """One knob at a time. `best` and `offers` are valid at any moment, so `measure` may raise to end it."""

    def __init__(self, standings: Standings, measure: Callable[[Choice], Trial]) -> None:
        """The standings hold the starting config's trial."""
        self.standings, self._space, self._measure = standings, standings.space, measure
        self.best = standings.start if standings.start.outcome == "ran" else None
        self.offers: dict[str, Trial] = {}  # by name
        self.skipped: list[tuple[Choice, str]] = []
        self._batches = self._space.batches(standings.any_batch)
        self._recomputations = list(self._space.knobs[RECOMPUTATION].values)

    def run(self) -> None:
        if self.best is None:
            self.best = self._try(
                self._space.moved({}, {BATCH: self._batches[0], RECOMPUTATION: self._recomputations[0]})
            )
        if self.best is None:
            return
        self._space.find_offers(statistics.fmean(step.tokens for step in self.best.timed))
        # What the first trial found comes first: nothing else shows while the model waits for data.
        if compare.waiting(self._best) >= _DATA_BOUND:
            self._loader()
        is_unfused = self._space.facts.attention in _UNFUSED
        if is_unfused:
            self._kernels()
        self._batch_and_recomputation()
        settled, was_short_of_memory = self._best, self._is_short_of_memory()
        if not is_unfused:
            self._kernels()
        self._loader()
        if self._best is not settled and was_short_of_memory:  # a fused kernel may have made room
            self._batch_and_recomputation()
        self._confirm()
        self._make_room()
        self._measure_offers()

    @property
    def _best(self) -> Trial:
        assert self.best
        return self.best

    def _run(self, choice: Choice) -> Trial:
        self.standings.trials.append(trial := self._measure(choice))
        return trial

    def _try(self, choice: Choice) -> Trial | None:
        """Its trial, if it can be used."""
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
        """Along the batch sizes: up two at a time while that gains, and then to the best one's neighbours."""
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

    def _batch_and_recomputation(self) -> None:
        space = self._space
        self._climb(self._best, self._batches, self._take_if_faster)
        appetite = space.appetite(self._best.choice)
        for name in self._recomputations[appetite + 1 :]:
            self._keep_more(name)
        # The other way to spend memory: compute more again, and take a larger batch.
        larger = [size for size in self._batches if size > space.batch_of(self._best.choice)]
        is_unchanged = appetite == space.appetite(self._best.choice)
        if (
            appetite
            and is_unchanged
            and larger
            and self._lacks_memory(space.moved(self._best.choice, {BATCH: larger[0]}))
        ):
            moves: Choice = {BATCH: larger[0], RECOMPUTATION: self._recomputations[appetite - 1]}
            if trial := self._try(space.moved(self._best.choice, moves)):
                self._take_if_faster(trial)
                self._climb(trial, larger, self._take_if_faster)

    def _keep_more(self, recomputation: str) -> None:
        """At the largest batch that then fits, unless that batch is too slow to win."""
        space, best = self._space, self._best
        for size in reversed([size for size in self._batches if size <= space.batch_of(best.choice)]):
            known = self.standings.latest(space.moved(best.choice, {BATCH: size}))
            if known and known.outcome == "ran" and compare.gain(best, known) > _MOST_FROM_RECOMPUTATION:
                return
            choice = space.moved(best.choice, {BATCH: size, RECOMPUTATION: recomputation})
            self._take_if_faster(self._try(choice))
            if not self._lacks_memory(choice):
                return

    def _kernels(self) -> None:
        for name, knob in self._space.knobs.items():
            for value in knob.values if name != RECOMPUTATION else ():
                self._move({name: value})

    def _loader(self) -> None:
        left_behind: set[int] = set()  # numbers of workers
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

    def _confirm(self) -> None:
        """The best of many noisy trials looks better than it is."""
        start, choice = self.standings.start, self._best.choice
        if not choice or start.outcome != "ran" or compare.gain(self._best, start) >= _BEYOND_DOUBT:
            return
        start_again, again = self._run({}), self._run(choice)
        if start_again.outcome == "ran":
            start = start_again
        self.best = again if not self.standings.fault(again) and compare.is_faster(again, start) else start

    def _make_room(self) -> None:
        """For the safe config: smaller batches first, and then more recomputation."""
        standings, space, choice = self.standings, self._space, self._best.choice
        if margin(self._best) >= standings.safe_margin:
            return
        smaller = [size for size in reversed(self._batches) if size <= space.batch_of(choice)]
        for recomputation in reversed(self._recomputations[: space.appetite(choice) + 1]):
            for size in smaller:
                trial = self._try(space.moved(choice, {BATCH: size, RECOMPUTATION: recomputation}))
                if trial and margin(trial) >= standings.safe_margin:
                    break

    def _measure_offers(self) -> None:
        sizes = [size for size in self._space.batches(any_result=True) if self.standings.is_offer({BATCH: size})]
        sizes = sorted([*sizes, self._space.batch_of(self._best.choice)])
        self._climb(self._best, sizes, lambda trial: self.offers.update({BATCH: trial}))
        for name in self._space.offers:
            choice = {**self._best.choice, OFFER: name}
            self.offers[name] = self.standings.latest(choice) or self._run(choice)

"""Splits wall time into data wait, compute and other, step by step, without waiting for the device.

The host queues work and runs ahead, so its own clock would charge a step's queued work to whatever waits for the device
next, such as the next fetch. Each boundary is therefore a mark on the device's clock, read once the device has passed
it. A fetch during which the device was busy then takes no time, since it cost none.
"""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from trainfeed.loader.step_batches import StepTotals
from trainfeed.monitor.spans import TimePoint, Timer, TimeSpan, seconds_by_name
from trainfeed.monitor.step_line import ROLLOUT_PARTS, StepLine, listed, slowest
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.distributed import World

_NOT_YET = -1.0  # sent in place of a forward time that the device has not reached
_SHARED_AT_ONCE = 8  # more than one, so that the ranks catch up after a device has lagged


@dataclass
class _Fetch:
    began: TimePoint
    ended: TimePoint
    waits: Sequence[float]  # by rank, on the hosts' clocks
    totals: StepTotals
    is_interleaved: bool


@dataclass
class _EndedStep:
    """A step that the host has ended."""

    number: int
    epoch: float | None
    fetch: _Fetch
    spans: list[TimeSpan]
    ended: TimePoint
    load_counts: list[list[float]] = field(default_factory=list)  # for `StepLine.set_loads`
    is_measured: bool = False
    line: StepLine | None = None  # once it is measured, unless that failed
    forwards: list[float] | None = None  # by rank, once all have measured it

    @property
    def forward_s(self) -> float:
        return self.line.forward_s if self.line else 0.0


@dataclass
class _ClosedStep:
    """A step whose logging, evaluation and saving are over too."""

    step: _EndedStep
    opened: TimePoint
    closed: TimePoint
    pauses: list[TimeSpan]
    time: float
    is_first: bool


class _Unlogged:
    """Holds the sums over the steps since the framework last logged."""

    def __init__(self) -> None:
        self.steps, self.ranks = 0, 1
        self.sums: dict[str, float] = defaultdict(float)  # by the field of StepLine
        self._wait_by_slowest_rank: dict[int, float] = defaultdict(float)

    def add(self, line: StepLine, ranks: int) -> None:
        self.steps, self.ranks = self.steps + 1, ranks
        self._wait_by_slowest_rank[line.slowest_rank] += line.data_wait_s
        for name in ("data_wait_s", "data_wait_mean_s", "compute_s", "samples", "tokens", *ROLLOUT_PARTS):
            if getattr(line, name) is not None:
                self.sums[name] += getattr(line, name)

    def averages(self) -> dict[str, float]:
        """Return the figures for the framework's log, or nothing if no step has been measured."""
        sums, waits = self.sums, self._wait_by_slowest_rank
        wall_s = sums["data_wait_s"] + sums["compute_s"] + sums["other_s"]
        if not self.steps or wall_s <= 0:
            return {}
        figures = {name: sums[name] / self.steps for name in ("data_wait_s", "compute_s", "other_s")}
        figures.update(samples_per_s=sums["samples"] / wall_s, tokens_per_s=sums["tokens"] / wall_s)
        figures.update({name: sums[name] / self.steps for name in ROLLOUT_PARTS if name in sums})
        if self.ranks > 1:
            figures["data_wait_mean_s"] = sums["data_wait_mean_s"] / self.steps
            figures["slowest_rank"] = max(waits, key=lambda rank: waits[rank])
        return {name: round(value, 4) for name, value in figures.items()}


class StepClock:
    """Times each step. A step starts when the one before is closed, so no time falls between two steps."""

    def __init__(self, timer: Timer, world: World) -> None:
        self.latest_step_s: float | None = None  # the wait and compute of the last step that was measured
        self._timer, self._world = timer, world
        self._opened = self._fetch_began = timer.mark()
        self._fetch: _Fetch | None = None
        self._pauses: list[TimeSpan] = []
        self._unclosed: _EndedStep | None = None
        self._is_first = True
        self._unmeasured: deque[_EndedStep] = deque()
        self._unshared: deque[_EndedStep] = deque()  # the same steps on every rank, whatever their devices have done
        self._unfinished: deque[_ClosedStep] = deque()
        self._finished: list[StepLine] = []
        self._unlogged = _Unlogged()

    def begin_fetch(self) -> None:
        """Mark the start of the wait for a step's batches."""
        self._fetch_began = self._timer.mark()

    def end_fetch(self, waits: Sequence[float], totals: StepTotals, is_interleaved: bool) -> None:
        """Mark that all ranks have their batches. A loop that fetches as it computes calls this at the step's end."""
        self._fetch = _Fetch(self._fetch_began, self._timer.mark(), waits, totals, is_interleaved)

    def set_tokens(self, tokens: float, padded_tokens: float) -> None:
        """Set the tokens of the step under way, where they were not known at its fetch."""
        if self._fetch:
            self._fetch.totals = self._fetch.totals._replace(tokens=tokens, padded_tokens=padded_tokens)

    def end_step(self, number: int, epoch: float | None, spans: list[TimeSpan], load_counts: list[float]) -> None:
        """End a step, and exchange its load counts and the forward times measured so far. Call it on every rank."""
        fetch = self._fetch or _Fetch(self._fetch_began, self._fetch_began, [0.0], StepTotals.of([]), False)
        step = _EndedStep(number, epoch, fetch, spans, self._timer.mark())
        self._fetch, self._unclosed = None, step
        self._unmeasured.append(step)
        self._unshared.append(step)
        self._measure_reached()
        oldest = islice(self._unshared, _SHARED_AT_ONCE)
        forwards = [each.forward_s if each.is_measured else _NOT_YET for each in oldest]
        gathered = self._world.all_gather_floats([*load_counts, *forwards])
        step.load_counts = gathered[: len(load_counts)]
        self._store_forwards(gathered[len(load_counts) :])

    def add_pause(self, pause: TimeSpan) -> None:
        """Add a span named "eval_s" or "save_s" to the step's other time."""
        self._pauses.append(pause)

    def close(self) -> None:
        """End the wall time of the step that has ended since the last call, if there is one."""
        if self._unclosed is None:
            return
        now = self._timer.mark()
        closed = _ClosedStep(self._unclosed, self._opened, now, self._pauses, time.time(), self._is_first)
        self._unfinished.append(closed)
        self._unclosed, self._opened, self._pauses, self._is_first = None, now, [], False

    def catch_up(self) -> None:
        """Wait for the device, so that the line of every closed step can be finished. Call it on every rank."""
        self._wait_for_device()
        self._measure_reached()
        if self._unshared:
            self._store_forwards(self._world.all_gather_floats([step.forward_s for step in self._unshared]))

    def give_up_on_other_ranks(self) -> None:
        """Finish the measured steps without waiting. After an error, other ranks or the device may never answer."""
        self._measure_reached()
        while self._unshared and self._unshared[0].is_measured:
            self._unshared.popleft().forwards = []

    def take_lines(self) -> list[StepLine]:
        """Return the lines that have become complete since the last call, in order."""
        self._finish_reached()
        lines, self._finished = self._finished, []
        return lines

    def averages(self) -> dict[str, float]:
        """Return the mean figures of the steps that the device has finished since the last call.

        A step logs before it saves, so its other time shows in the next entry.
        """
        self._measure_reached()
        self._finish_reached()
        figures = self._unlogged.averages()
        if figures:
            self._unlogged = _Unlogged()
        return figures

    def _store_forwards(self, forwards_by_step: list[list[float]]) -> None:
        """Store the forward times of the oldest unshared steps. All ranks get the same values, so they stay in sync."""
        for forwards in forwards_by_step:
            if _NOT_YET in forwards:
                return
            self._unshared.popleft().forwards = forwards

    @never_fatal
    def _wait_for_device(self) -> None:
        self._timer.mark().wait()

    @never_fatal
    def _measure_reached(self) -> None:
        while self._unmeasured and self._unmeasured[0].ended.is_reached():
            step = self._unmeasured.popleft()
            step.is_measured = True
            step.line = line = _measure(step)
            self._unlogged.add(line, len(step.fetch.waits))
            self.latest_step_s = line.data_wait_s + line.compute_s

    @never_fatal
    def _finish_reached(self) -> None:
        while self._unfinished:
            oldest = self._unfinished[0]
            line, forwards = oldest.step.line, oldest.step.forwards
            if forwards is None or not oldest.closed.is_reached():
                return
            self._unfinished.popleft()
            if line is None:
                continue
            pauses = seconds_by_name(oldest.pauses)
            line.eval_s, line.save_s = pauses.get("eval_s"), pauses.get("save_s")
            line.set_forwards(forwards)
            if oldest.step.load_counts:
                line.set_loads(oldest.step.load_counts)
            line.set_wall(oldest.opened.seconds_until(oldest.closed))
            line.time = oldest.time
            if oldest.is_first:
                line.first = True
            self._unlogged.sums["other_s"] += line.other_s
            self._finished.append(line)


def _measure(step: _EndedStep) -> StepLine:
    fetch, totals = step.fetch, step.fetch.totals
    fetch_s = fetch.began.seconds_until(fetch.ended)
    waits = fetch.waits
    if not fetch.is_interleaved:
        # For this long the host fetched while the device was still busy with the step before.
        hidden_s = max(fetch.ended.host_s - fetch.began.host_s - fetch_s, 0.0)
        waits = [max(wait - hidden_s, 0.0) for wait in waits]
    # What a rank waited while this one was still saving or logging delayed no other rank.
    wait_s = min(max(waits), fetch_s)
    compute_s = fetch.ended.seconds_until(step.ended)
    if fetch.is_interleaved:
        compute_s += fetch_s - wait_s

    parts = seconds_by_name(step.spans)
    forward_s, engine_step_s = parts.get("forward", 0.0), parts.get("engine_step", 0.0)
    line = StepLine(
        step=step.number,
        epoch=step.epoch,
        compute_s=compute_s,
        data_wait_s=wait_s,
        data_wait_mean_s=min(fmean(waits), wait_s),
        slowest_rank=slowest(fetch.waits),
        build_s=totals.build_s / len(waits),
        samples=round(totals.samples),
        tokens=round(totals.tokens),
        padded_tokens=round(totals.padded_tokens),
        forward_s=forward_s,
        backward_s=max(parts.get("passes", 0.0) - forward_s - engine_step_s, 0.0),
        optimizer_s=parts.get("optimizer", 0.0) + engine_step_s,
        vision_forward_s=parts.get("vision"),
        rank_wait_s=listed(waits),
    )
    if "rollout" in parts:
        line.set_rollout(parts)
    return line

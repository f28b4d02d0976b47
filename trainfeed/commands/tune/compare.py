"""Decides whether one trial is faster than another, and whether it trains the same. Pure arithmetic."""

import functools
import math
import statistics
from collections.abc import Iterable
from dataclasses import replace

from trainfeed.commands.tune.records import Trial

# A gain below LEAST_NOISE never counts, however steady the steps were: two launches differ by that much.
LEAST_NOISE, MOST_NOISE = 0.03, 0.10
# For the loss, and the gradient's norm. Another kernel or batch shape rounds in another way.
_SINGLE_PRECISION, _HALF_PRECISION = (1e-3, 5e-3), (2e-2, 5e-2)
_LOGGED_TO = 1e-4


def _seconds(trial: Trial) -> float:
    """Return the time of the timed steps, or the loader's if that is longer: a full queue can hide a slow loader."""
    assert trial.facts
    building_s = sum(step.build_s for step in trial.timed) / max(trial.facts.workers, 1)
    return max(sum(step.seconds for step in trial.timed), building_s)


def step_s(trial: Trial) -> float:
    """Return the mean time of a step."""
    return _seconds(trial) / len(trial.timed)


def rows_per_s(trial: Trial) -> float:
    return sum(step.rows for step in trial.timed) / _seconds(trial)


def waiting(trial: Trial) -> float:
    """Return the share of the time that a long run would spend waiting for data."""
    return 1 - sum(step.seconds - step.wait_s for step in trial.timed) / _seconds(trial)


def side_by_side(trial: Trial, other: Trial) -> tuple[Trial, Trial]:
    """Return both trials, cut to the steps that both timed. A fast trial takes more steps, and rows differ in cost."""
    steps = min(len(trial.timed), len(other.timed))
    return replace(trial, steps=trial.timed[:steps]), replace(other, steps=other.timed[:steps])


def gain(trial: Trial, over: Trial) -> float:
    """Return how many times as many rows per second `trial` trains as `over`."""
    trial, over = side_by_side(trial, over)
    return rows_per_s(trial) / rows_per_s(over)


def fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    def order(trial: Trial, other: Trial) -> int:
        return int(gain(other, trial) > 1) - int(gain(trial, other) > 1)

    return sorted(trials, key=functools.cmp_to_key(order))


def scatter(trial: Trial, other: Trial) -> float:
    """Return the relative standard deviation of the gain from step to step. Paired steps have the same rows."""
    pairs = zip(trial.timed, other.timed, strict=False)
    return statistics.stdev(math.log(one.seconds / two.seconds) for one, two in pairs)


def noise(trial: Trial, other: Trial) -> float:
    """Return two standard errors of the gain, kept between `LEAST_NOISE` and `MOST_NOISE`."""
    errors = 2 * scatter(trial, other) / math.sqrt(min(len(trial.timed), len(other.timed)))
    return min(max(errors, LEAST_NOISE), MOST_NOISE)


def is_faster(trial: Trial, than: Trial) -> bool:
    """Return whether the gain is larger than the noise."""
    return gain(trial, than) > 1 + noise(trial, than)


def tolerances(is_half_precision: bool) -> tuple[float, float]:
    """Return how far rounding alone can move the loss and the gradient's norm, as shares."""
    return _HALF_PRECISION if is_half_precision else _SINGLE_PRECISION


def is_close(got: float, wanted: float, tolerance: float) -> bool:
    return math.isclose(got, wanted, rel_tol=tolerance, abs_tol=_LOGGED_TO)


def difference(trial: Trial, reference: Trial) -> str | None:
    """Return how the trial's rows, loss or gradient norm differ from the reference's, in the steps that both ran."""
    for step, expected in zip(trial.steps, reference.steps, strict=False):
        if step.role in ("check", "timed") and step.rows_digest != expected.rows_digest:
            return f"Step {step.number} has different rows."
    if trial.loss is None or reference.loss is None:
        return "The first step logged no loss to compare."
    assert reference.facts
    pairs = ("loss", trial.loss, reference.loss), ("gradient norm", trial.gradient_norm, reference.gradient_norm)
    for (name, got, wanted), tolerance in zip(pairs, tolerances(reference.facts.is_half_precision), strict=True):
        if got is None or wanted is None or (name != "loss" and not math.isfinite(wanted)):  # fp16 overflows at first
            continue
        if not is_close(got, wanted, tolerance):
            return f"The first step's {name} is {got:.5g}, not {wanted:.5g}."
    return None

"""Seeded properties of the position's arithmetic."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainfeed.rows.totals import checksum
from trainfeed.schedule.layout import Curve, Layout, done_first, pack_counts, unpack_counts
from trainfeed.schedule.plan import Plan

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(st.lists(st.integers(0, 1) | st.integers(0, 1000), max_size=50))
def test_counts_survive_being_packed(counts):
    assert unpack_counts(pack_counts(np.array(counts, np.int64)), len(counts)).tolist() == counts


@seeded
@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.data())
def test_the_rest_of_any_order_is_what_is_not_done(order, data):
    done = data.draw(st.integers(0, len(order)))
    counts = np.bincount(np.array(order[:done], np.int64), minlength=10)
    assert done_first(np.array(order), counts).tolist() == order
    other = data.draw(st.permutations(order))
    assert Counter(done_first(np.array(other), counts)[done:].tolist()) == Counter(order[done:])


@seeded
@given(st.integers(1, 500), st.integers(1, 64), st.integers(0, 3))
def test_the_curve_rises_and_passes_through_the_first_start_s_steps(samples, step_samples, epoch):
    steps = -(-samples // step_samples)
    curve = Curve(steps, step_samples / samples)
    at_steps = [curve.point(epoch, min(step * step_samples / samples, 1)) for step in range(steps + 1)]
    assert at_steps == [epoch * steps + step for step in range(steps + 1)]
    assert np.all(np.diff([curve.point(epoch, done / samples) for done in range(samples + 1)]) > 0)


@seeded
@given(st.integers(1, 30), st.integers(-20, 20), st.integers(1, 7))
def test_shifted_steps_save_on_the_ends_of_epochs_and_on_round_numbers(steps, offset, save_steps):
    resumed = max(offset, 0) + 1
    shifts = {"resumed_step": resumed, "step_offset": offset, "added_steps": offset}
    plan = Plan(Layout(steps, 1, 1, False), steps, 1, 1, 1, 40, -1, None, "steps", save_steps, 1, **shifts)
    later = range(resumed + 1, 40 * steps + offset + 1)
    assert list(plan.saves()) == [step for step in later if step % save_steps == 0 or (step - offset) % steps == 0]


@seeded
@given(st.lists(st.integers(0, 2**43), max_size=30))
def test_the_checksum_is_the_same_for_lists_and_arrays(rows):
    assert checksum(rows) == checksum(np.array(rows[::-1], np.int64))


def test_the_plan_warns_when_the_run_ends_before_its_schedule():
    text = " ".join(Plan(Layout(16, 1, 4, False), 4, 1, 4, 1, 3, max_steps=1000, max_epochs=1).describe())
    assert "spans 1,000 steps, and the run ends 0.4% of the way through it" in text
    assert "warning" not in " ".join(Plan(Layout(16, 1, 4, False), 4, 1, 4, 1, 3, max_steps=1000).describe())

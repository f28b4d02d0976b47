"""Seeded properties of the save plan."""

import itertools
import math
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from trainfeed.schedule.layout import Layout
from trainfeed.schedule.plan import Plan

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(st.integers(1, 200), st.sampled_from([0.1, 0.25, 0.5, 1, 1.5, 2]), st.integers(1, 5))
def test_epoch_saves_are_the_first_steps_at_or_past_each_multiple(steps, every, epochs):
    plan = Plan(Layout(steps, 1, 1, False), steps, 1, 1, 1, epochs, save_every_epochs=every)
    marks = (math.ceil(Fraction(str(every)) * steps * n) for n in itertools.count(1))
    expected = sorted(set(itertools.takewhile(lambda step: step <= steps * epochs, marks)))
    assert list(plan.saves()) == expected == [n for n in range(1, steps * epochs + 1) if plan.is_epoch_multiple(n)]


def test_the_plan_says_when_save_total_limit_removes_epoch_saves():
    plan = Plan(Layout(10, 1, 1, False), 10, 1, 1, 1, 4.5, save_strategy="epoch", save_total_limit=2)
    assert plan.describe()[-3:-1] == ["45 steps in all, to epoch 4.5", "5 saves, at step 10, 20, 30, 40, 45"]
    assert plan.describe()[-1].startswith("save_total_limit 2 will remove 3 epoch saves, up to step 30")

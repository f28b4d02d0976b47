"""Resuming on other ranks, with another batch, in another order, or on edited data."""

import json
from collections import Counter

import pytest
from support import toy
from support.data import text_rows, turns
from support.release import ReleaseLab

ROWS = 29
ONCE = Counter(range(ROWS))
SAVES = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
EVERYWHERE = pytest.mark.stacks("old", "oldest", "newest")


def start(lab, ranks, batch, accumulation, after=None, step=None, rows=None, **changes):
    arguments = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, **SAVES, **changes}
    if after:
        arguments.update(resume_from_checkpoint=str(after.output / f"checkpoint-{step}"))
    return lab.train(rows or text_rows(ROWS), True, ranks, **arguments)


def steps_of(run, first=1, last=10**9):
    """The rows of each step, whichever rank and batch had them."""
    steps = {int(name.split()[1]): ranks for name, ranks in run.rows_by_step().items()}
    return {
        step: sorted(row for batches in ranks.values() for batch in batches for row in batch)
        for step, ranks in steps.items()
        if first <= step <= last
    }


def assert_each_row_once_an_epoch(*parts, epochs=2):
    steps = {step: rows for part in parts for step, rows in part.items()}
    assert list(steps) == list(range(1, sum(map(len, parts)) + 1))
    order = [row for rows in steps.values() for row in rows]
    assert len(order) == epochs * ROWS
    assert all(Counter(order[start : start + ROWS]) == ONCE for start in range(0, len(order), ROWS))


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param((2, 2, 1), (1, 1, 4), marks=pytest.mark.slow("swift")),
        pytest.param((1, 2, 2), (2, 1, 2), marks=pytest.mark.slow("llamafactory")),
    ],
)
def test_other_ranks_with_the_same_global_batch_and_with_another(lab, first, second):
    unbroken = start(lab, *first)
    same = start(lab, *second, unbroken, 3)
    assert steps_of(same) == steps_of(unbroken, first=4)
    assert same.logged("learning_rate") == unbroken.logged("learning_rate")[3:]

    other = start(lab, second[0], 5, 1, unbroken, 3)
    assert_each_row_once_an_epoch(steps_of(unbroken, last=3), steps_of(other))
    before, after = unbroken.logged("learning_rate"), other.logged("learning_rate")
    assert before[2] > after[0] > before[5]  # ms-swift logs the next step's, and LLaMA-Factory this step's
    assert after == sorted(after, reverse=True) and after[-1] < before[-4]
    assert other.checkpoints == list(steps_of(other)) == other.summary["plan"]["saves"]
    assert [line["step"] for line in other.lines("steps")] == list(range(1, other.checkpoints[-1] + 1))
    assert other.lines("steps")[-1]["epoch"] == 2
    assert "Epoch 1: 29 rows trained, 0 skipped, 0 dropped, of 29 in the files" in other.log


@pytest.mark.slow
def test_three_resumes_in_a_row(lab):
    first = start(lab, 2, 2, 1, num_train_epochs=3)
    second = start(lab, 1, 3, 1, first, 2, num_train_epochs=3)
    third = start(lab, 2, 1, 5, second, 5, num_train_epochs=3, seed=7, data_seed=7)
    fourth = start(lab, 1, 7, 1, third, 8, num_train_epochs=3, seed=7, data_seed=7)
    parts = steps_of(first, last=2), steps_of(second, last=5), steps_of(third, last=8), steps_of(fourth)
    assert_each_row_once_an_epoch(*parts, epochs=3)
    assert [(line["epoch"], line["trained"]) for line in fourth.lines("epochs")] == [(1, 29), (2, 29), (3, 29)]


@pytest.mark.slow("swift")
def test_shuffling_switched_off_and_edited_rows(lab):
    unbroken = start(lab, 1, 4, 1)
    in_order = {
        "lf": {"disable_shuffling": True},
        "swift": {"train_dataloader_shuffle": False, "dataset_shuffle": False},
    }
    rest = start(lab, 1, 4, 1, unbroken, 3, **in_order)
    assert_each_row_once_an_epoch(steps_of(unbroken, last=3), steps_of(rest))
    assert steps_of(rest) != steps_of(unbroken, first=4)

    rows = text_rows(400)
    unbroken = start(lab, 1, 50, 1, rows=rows, num_train_epochs=1)
    rows[201] = {"messages": turns("edited", 201)}  # no sample of a few rows would show it
    edited = start(lab, 1, 50, 1, unbroken, 3, rows=rows, num_train_epochs=1)
    assert "rows.jsonl' changed since the checkpoint" in edited.log
    assert "Epoch 1: 400 rows trained" in edited.log
    done = {row for rows in steps_of(unbroken, last=3).values() for row in rows}
    assert edited.trained() == Counter(set(range(400)) - (done - {201}))


@pytest.mark.slow
def test_a_checkpoint_of_the_first_release_resumes_on_other_ranks(lab):
    then = start(ReleaseLab(lab), 1, 4, 1)
    assert steps_of(start(lab, 2, 2, 1, then, 3)) == steps_of(then, first=4)
    other = start(lab, 2, 3, 1, then, 3, lf={"seed": 7})
    assert_each_row_once_an_epoch(steps_of(then, last=3), steps_of(other))


def test_no_row_that_is_done_is_fetched(tmp_path):
    first = toy.train(tmp_path, toy.Rows(40), 1, 4, stop_at=6, num_train_epochs=1)

    class Strict(toy.Rows):
        def __getitem__(self, row):
            assert row not in first.trained(1)
            return super().__getitem__(row)

    rest = toy.train(tmp_path, Strict(40), 1, 5, resume=first.checkpoint, num_train_epochs=1)
    assert first.trained(1) + rest.trained(1) == Counter(range(40))


@EVERYWHERE
@pytest.mark.parametrize("batch", [2, 8])
def test_the_learning_rate_keeps_its_curve_and_saves_keep_their_epochs(tmp_path, batch):
    curve = {"num_train_epochs": 3, "lr_scheduler_type": "cosine", "warmup_steps": 12, "learning_rate": 1.0}
    unbroken = toy.train(tmp_path / "whole", toy.Rows(32), 1, 4, **curve)
    first = toy.train(tmp_path, toy.Rows(32), 1, 4, stop_at=6, **curve)
    rest = toy.train(
        tmp_path, toy.Rows(32), 1, batch, resume=first.checkpoint, settings={"save_every_epochs": 1}, **curve
    )

    rate_by_rows_done = {4 * (step - 1): about["rate"] for step, about in unbroken.steps.items()}
    rates = {24 + batch * (step - 7): about["rate"] for step, about in rest.steps.items()}
    assert max(rates) == 3 * 32 - batch
    shared = rates.keys() & rate_by_rows_done.keys()
    assert len(shared) >= 9
    assert {done: rates[done] for done in shared} == pytest.approx({done: rate_by_rows_done[done] for done in shared})
    ends = [6 + (rows - 24) // batch for rows in (32, 64, 96)]
    assert sorted(int(path.name.split("-")[1]) for path in rest.output.glob("checkpoint-*")) == [6, *ends]


@EVERYWHERE
def test_a_resume_after_a_change_of_batch_equals_going_on(tmp_path):
    curve = {"num_train_epochs": 3, "lr_scheduler_type": "cosine", "warmup_steps": 3}
    first = toy.train(tmp_path / "a", toy.Rows(ROWS), 1, 4, stop_at=3, **curve)
    unbroken = toy.train(tmp_path / "b", toy.Rows(ROWS), 1, 5, 2, resume=first.checkpoint, **curve)
    part = toy.train(tmp_path / "c", toy.Rows(ROWS), 1, 5, 2, resume=first.checkpoint, stop_at=6, **curve)
    rest = toy.train(tmp_path / "c", toy.Rows(ROWS), 1, 5, 2, resume=part.checkpoint, **curve)
    assert {**part.steps, **rest.steps} == unbroken.steps


@EVERYWHERE
def test_max_steps_stays_a_number_of_steps(tmp_path):
    first = toy.train(tmp_path, toy.Rows(12), 1, 2, stop_at=4, max_steps=10)
    rest = toy.train(tmp_path, toy.Rows(12), 1, 6, resume=first.checkpoint, max_steps=10)
    assert list(rest.steps) == list(range(5, 11))
    assert first.trained(1) + rest.trained(1) == rest.trained(2) == rest.trained(3) == Counter(range(12))


def test_the_list_of_done_rows_is_compact(tmp_path):
    run = toy.train(tmp_path, toy.Rows(100_000), 1, 25_000, stop_at=2, num_train_epochs=1)
    stored = run.checkpoint / "trainfeed_plan.json"
    assert stored.stat().st_size < 50_000
    assert json.loads(stored.read_text())["epoch_totals"]["trained"] == 50_000

import numpy as np
import pytest
from support.data import numbers_in, text_rows
from support.lab import TRANSFORMERS

pytestmark = [pytest.mark.every_stack, pytest.mark.stacks("old")]
# On one rank, an epoch is 4 steps, and its last is short.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "save_strategy": "steps",
    "save_steps": 1,
}


def order(run, after=0):
    return [numbers_in(batch["labels"]) for batch in run.batches(after=after)]


def resumed(lab, unbroken, step, rows, plugin=True, ranks=1, **changes):
    checkpoint = str(unbroken.output / f"checkpoint-{step}")
    return lab.train(rows, plugin, ranks, resume_from_checkpoint=checkpoint, **{**ARGUMENTS, **changes})


@pytest.mark.parametrize(("ranks", "rows", "steps"), [(1, 13, (4, 6)), (2, 19, (4,))])
def test_a_resumed_run_equals_an_unbroken_one(lab, ranks, rows, steps):
    unbroken = lab.train(text_rows(rows), True, ranks, **ARGUMENTS)
    for step in steps:
        rest = resumed(lab, unbroken, step, text_rows(rows), ranks=ranks)
        assert order(rest) == order(unbroken, after=step)
        assert rest.losses == unbroken.losses[step:]
        assert all(np.array_equal(rest.weights()[name], weight) for name, weight in unbroken.weights().items())
        assert [(s["step"], s["epoch"]) for s in rest.lines("steps")] == [
            (s["step"], s["epoch"]) for s in unbroken.lines("steps")
        ]
        assert f"Epoch 2: {rows} rows trained" in rest.log


def test_a_stock_checkpoint_resumes(lab):
    unbroken = lab.train(text_rows(16), None, **ARGUMENTS)
    rest = resumed(lab, unbroken, 6, text_rows(16))
    assert "made without trainfeed" in rest.log
    assert order(rest) == order(unbroken, after=6)
    if TRANSFORMERS < (5, 0):  # stock replays the first epoch's shuffle
        assert order(resumed(lab, unbroken, 6, text_rows(16), None)) != order(unbroken, after=6)


def test_a_changed_batch_size_is_reported(lab):
    unbroken = lab.train(text_rows(16), **ARGUMENTS)
    rest = resumed(lab, unbroken, 5, text_rows(18), gradient_accumulation_steps=1)
    assert "the number of samples from 16 to 18; gradient accumulation from 2 to 1" in rest.log
    assert "rows are matched by their content" in rest.log

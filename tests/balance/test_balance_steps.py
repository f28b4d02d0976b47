"""`balance_steps` on video, through each framework's command line, on two ranks."""

import json

import numpy as np
import pytest
from support import engines
from support.clips import encode
from support.data import video_row
from support.engines import IN_ORDER, assert_same_weights, merged, rows_of_steps
from support.release import ReleaseLab

SECONDS = [4, 1, 1, 2, 4, 1, 1, 1, 4, 1, 2]  # a whole step, and a short one with an odd row out
STEP = merged({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 1e9}, IN_ORDER)
SAVING = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
SAVING.update(adam_epsilon=1e-4)  # or Adam makes a whole step of the rounding error in a gradient that should be 0


def note_gradients(note):
    import torch
    from accelerate.optimizer import AcceleratedOptimizer

    step = AcceleratedOptimizer.step

    def noting_step(optimizer, *args, **kwargs):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        note(torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]).numpy())
        return step(optimizer, *args, **kwargs)

    AcceleratedOptimizer.step = noting_step


@pytest.fixture
def rows(lab):
    """Return rows whose answers differ in length too, so that a batch's mean depends on which rows share it."""
    videos = {length: encode(lab.folder / f"{length}.mp4", indices=range(25 * length)) for length in set(SECONDS)}
    rows = [video_row(number, videos[length]) for number, length in enumerate(SECONDS)]
    for number, row in enumerate(rows):
        row["messages"][1]["content"] += "a" * (number * 7 % 11)
    return lab.rows_file(rows)


def waited_for(run):
    """Return the busier rank's padded tokens in the first step."""
    batches = run.batches()
    return max(sum(batch["input_ids"].size for batch in own[:2]) for own in (batches, batches[len(batches) // 2 :]))


@pytest.mark.slow("swift")
@pytest.mark.every_stack
def test_each_step_keeps_its_rows_and_its_gradient_and_takes_less(lab, rows):
    lab.probe(note_gradients)
    arguments = {**STEP, "learning_rate": 0.0, "average_tokens_across_devices": True}
    on, off = (lab.train(rows, plugin, 2, **arguments) for plugin in (True, {"balance_steps": False}))
    assert rows_of_steps(on) == rows_of_steps(off) == {1: list(range(8)), 2: [8, 9, 10]}
    assert waited_for(on) < 0.9 * waited_for(off)
    assert len(on.notes) == 4
    for arranged, stock in zip(on.notes, off.notes, strict=True):
        np.testing.assert_allclose(arranged, stock, rtol=0, atol=1e-5 * np.abs(stock).max())
    assert on.losses == pytest.approx(off.losses, rel=1e-5)
    assert on.lines("epochs")[0]["fillers"] == off.lines("epochs")[0]["fillers"] == 1

    balance = on.summary["plan"]["balance"]
    assert balance["moves"] == ("samples" if lab.is_swift else "batches")
    assert f"it saves {balance['saved']:.0%} of the padded tokens" in on.log
    assert ("balance_steps measured 11 samples" in on.log) == lab.is_swift
    assert "balance_steps is off, because it is set to false" in off.log


def resumed(lab, rows, unbroken, ranks, plugin=True, **changes):
    checkpoint = str(unbroken.output / "checkpoint-1")
    return lab.train(rows, plugin, ranks, resume_from_checkpoint=checkpoint, **{**SAVING, **changes})


def assert_goes_on_as(unbroken, rest):
    assert rows_of_steps(rest) == {step: rows for step, rows in rows_of_steps(unbroken).items() if step > 1}
    assert rest.losses == pytest.approx(unbroken.losses[1:], rel=1e-4)
    assert_same_weights(rest.weights(), unbroken.weights(), 2e-5)


@pytest.mark.slow
def test_a_resume_in_mid_epoch_is_exact_and_may_change_the_ranks_or_the_setting(lab, rows):
    unbroken = lab.train(rows, True, 2, **SAVING)
    rest = resumed(lab, rows, unbroken, 2)
    assert unbroken.summary["plan"]["balance"]["saved"] > 0
    assert rest.rows_by_step().items() < unbroken.rows_by_step().items()
    assert rest.losses == unbroken.losses[1:]
    assert_same_weights(rest.weights(), unbroken.weights(), 0)

    alone = resumed(lab, rows, unbroken, 1, {"balance_steps": False}, gradient_accumulation_steps=4)
    assert_goes_on_as(unbroken, alone)


@pytest.mark.slow
def test_a_checkpoint_of_the_first_release_resumes_into_balanced_steps_on_other_ranks(lab, rows):
    lines = rows.read_text().splitlines(keepends=True)
    rows.write_text("".join(lines[:8]))  # no short step, which the release weighed in another way
    then = ReleaseLab(lab).train(rows, **{**SAVING, "gradient_accumulation_steps": 4})
    rest = resumed(lab, rows, then, 2)
    assert rest.summary["plan"]["balance"]["saved"] > 0
    assert_goes_on_as(then, rest)


@pytest.mark.slow
@pytest.mark.llamafactory
def test_batches_with_other_media_are_not_brought_into_one_micro_batch_of_zero_3(lab):
    """A batch with an image and a video calls the tower twice, and one with only videos calls it once."""
    engines.use_side_packages(lab, "deepspeed")
    rows = engines.mixed_rows(lab.folder, "iviv" + "vvvv" + "vvvv" + "vvvv")
    for long in (0, 4, 8, 12):  # so that the first rank's part of each micro-batch is the long one
        rows[long]["messages"][0]["content"] += "a" * 200
    run = lab.train(rows, True, 2, **merged(STEP, engines.zero(lab, 3), engines.TOWER_TRAINED))
    first, second = run.rows_by_step().values()
    assert list(first.values()) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert [[8, 9], [12, 13]] in [sorted(one_pass) for one_pass in zip(*second.values(), strict=True)]


@pytest.mark.slow("swift")
def test_check_says_what_the_run_will_do(lab, rows):
    checked = lab.trainfeed("check", rows, "--json", "--ranks", "2", deepspeed="zero3", **STEP)
    balance = next(json.loads(line) for line in checked.log.splitlines() if line.startswith("{"))["plan"]["balance"]
    assert (balance["on"], balance["lockstep"]) == (True, True)
    assert balance["moves"] == ("samples" if lab.is_swift else "batches")
    assert 0 <= balance["saved"] < 1
    if lab.is_swift:  # and the run finds the lengths that it has kept
        run = lab.train(rows, **STEP)
        assert run.summary["plan"]["balance"]["saved"] > 0
        assert "balance_steps measured" not in run.log


@pytest.mark.slow
def test_check_refuses_what_the_run_would(lab, rows):
    arguments = {"streaming": True, "max_steps": 2, "dataloader_num_workers": 1}
    checked = lab.trainfeed("check", rows, plugin={"balance_steps": True}, ok=False, **arguments)
    run = lab.train(rows, {"balance_steps": True}, ok=False, **arguments)
    for log in (checked.log, run.log):
        assert "balance_steps cannot apply, because a stream's samples are not known in advance" in log

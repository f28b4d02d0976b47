"""Both frameworks on the stand-in device, which refuses what an accelerator refuses and has Ascend's 8 dimensions."""

import itertools
import math
import os
import re
import subprocess
import sys

import pytest
from support import device, engines
from support.data import as_pairs
from support.engines import IN_ORDER, merged
from support.lab import TESTS

IN_CI = ("sft", "bf16", 2)
CASES = [
    pytest.param(*case, marks=pytest.mark.slow("llamafactory") if case == IN_CI else pytest.mark.slow)
    for case in itertools.product(("sft", "dpo"), ("bf16", "fp16"), (1, 2))
]
KINDS, BAD_ROW = "vvvvbvvvvv", 4  # two rows a step
STEPS, BAD_STEP, SAVED_STEP = 5, 3, 4


def hide_videos(note):
    from support import engines

    engines.hide_videos()


def arguments_for(lab, stage, precision, held_out):
    lab.rows_file(held_out, "held")
    dtype = {"bf16": "bfloat16", "fp16": "float16"}[precision]
    common = {precision: True, "save_strategy": "steps", "save_steps": SAVED_STEP, "eval_strategy": "steps"}
    common.update(eval_steps=SAVED_STEP, per_device_eval_batch_size=1)
    own = {
        "lf": {"finetuning_type": "lora", "eval_dataset": "held"},
        "swift": {"tuner_type": "lora", "torch_dtype": dtype, "val_dataset": str(lab.folder / "data" / "held.jsonl")},
    }
    pairs = {"lf": {"stage": "dpo"}, "swift": {"rlhf_type": "dpo"}, "action": "rlhf"}
    return merged(common, own, IN_ORDER, pairs if stage == "dpo" else {})


@pytest.mark.parametrize(("stage", "precision", "ranks"), CASES)
def test_a_run_with_a_bad_row_evaluates_resumes_sends_bytes_and_adds_no_wait(lab, stage, precision, ranks):
    device.use_device(lab)
    rows = engines.mixed_rows(lab.folder, KINDS)
    rows = as_pairs(lab.framework, rows) if stage == "dpo" else rows
    arguments = arguments_for(lab, stage, precision, rows[:2])
    arguments.update(ranks=ranks, gradient_accumulation_steps=2 // ranks)
    stock = lab.train(rows, None, **arguments)
    lab.probe(hide_videos)
    ours = lab.train(rows, **arguments)

    assert set(ours.trained()) == set(range(len(rows))) - {BAD_ROW}
    assert ours.ledger("row", "action") == [(BAD_ROW + 1, "skipped")]
    assert ours.losses[: BAD_STEP - 1] == pytest.approx(stock.losses[: BAD_STEP - 1], rel=2e-3)
    assert ours.logged("eval_loss")
    assert ours.logged("eval_loss") == pytest.approx(stock.logged("eval_loss"), rel=0.05)
    assert all(map(math.isfinite, ours.losses))
    assert [line["step"] for line in ours.lines("steps") if line["forward_s"] > 0] == list(range(1, STEPS + 1))
    table = ours.row_losses()
    assert set(table.row - 1) == set(ours.trained()) and table.is_exact.all() and table.grad_norm.notna().all()
    assert "The stand-in device" not in ours.log  # such as memory that a forked worker has freed

    for rank in range(ranks):
        waits, stock_waits = (device.counts_by_step(run, "wait", rank) for run in (ours, stock))
        for step in (2, BAD_STEP):  # the first step fills caches, and a save waits for the gradient to be checked
            assert 0 < waits[step].total() <= stock_waits[step].total(), f"{waits[step]}\n{stock_waits[step]}"

    values = stock.batches()[0]["pixel_values_videos"].size * (2 // ranks)  # of one rank's step
    sent, stock_sent = (device.counts_by_step(run, "bytes")[2] for run in (ours, stock))
    assert bytes_as(sent, "uint8") == pytest.approx(values / (2 if stage == "dpo" else 1), rel=0.01)  # once a pair
    assert bytes_as(sent, "float") < values / 10  # the model sends a few of its own
    assert bytes_as(stock_sent, "float") >= 2 * values

    engines.restore_videos(lab.folder)
    resumed = lab.train(rows, resume_from_checkpoint=str(ours.output / f"checkpoint-{SAVED_STEP}"), **arguments)
    assert set(resumed.trained()) == set(range(2 * SAVED_STEP, len(rows)))
    assert resumed.losses == ours.losses[SAVED_STEP:]


def bytes_as(counts, kind):
    return sum(count for name, count in counts.items() if kind in name)


@pytest.mark.slow
def test_the_tests_for_a_gpu_pass_on_the_stand_in():
    """This keeps them working between the rare times that a GPU runs them."""
    command = [sys.executable, "-m", "pytest", "--gpu", "--stand-in", "-q", "-p", "no:cacheprovider", TESTS / "gpu"]
    environment = {**os.environ, "LAB_HIDE_VIDEO_LIBRARIES": "1"}
    done = subprocess.run([*command, "-k", "not fp16"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 7

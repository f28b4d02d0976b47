"""Tests GRPO and GKD: bad rows, the plan, the totals and the timing."""

import json
import re
import shutil
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest
from support.clips import encode
from support.data import video_row
from support.lab import IS_SWIFT_3

pytestmark = [pytest.mark.swift, pytest.mark.skipif(not find_spec("msgspec"), reason="GRPO and GKD import msgspec")]

REWARD_S, GENERATION_S = 0.2, 0.3
GRPO = {"rlhf_type": "grpo", "reward_funcs": "repetition", "num_generations": 2, "max_completion_length": 2}
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 1e9, "weight_decay": 0, "save_strategy": "epoch"}
IN_ORDER = {"dataset_shuffle": False, "dataloader_num_workers": 0}


def fix_answers_and_rewards(note):
    """Make each answer and its reward depend only on the row and its place in the group. Generation still runs."""
    import os
    import time

    import torch
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

    from trainfeed.runtime import packages

    rank = int(os.environ.get("RANK", 0))
    if folder := os.environ.get(f"FOLDER_OF_RANK_{rank}"):
        os.environ["ROOT_IMAGE_DIR"] = folder
    module = packages.module("swift.rlhf_trainers.grpo_trainer", "swift.trainers.rlhf_trainer.grpo_trainer")
    generate, loss = module.GRPOTrainer._generate_completions, module.GRPOTrainer.compute_loss

    def generate_completions(trainer, samples):
        samples = generate(trainer, samples)
        time.sleep(float(os.environ.get("GENERATION_S", 0)))
        for at, sample in enumerate(samples, rank * len(samples)):
            fields = sample if isinstance(sample, dict) else vars(sample)
            number, place = fields.get("extra", fields)["number"], at % trainer.num_generations
            fields["messages"][-1]["content"] = f"R{number}R" + "abcd"[place] * (place + 1)
            fields["response_token_ids"] = []
        return samples

    def see(model, *args, **kwargs):
        """Sleep only outside the update, where the time must not count toward the tower's share of the forward pass."""
        time.sleep(0 if torch.is_grad_enabled() else float(os.environ.get("GENERATION_S", 0)))
        return tower(model, *args, **kwargs)

    def reward(_, completions, number, **columns):
        time.sleep(float(os.environ.get("REWARD_S", 0)))
        return [(1 + row) * len(answer) for answer, row in zip(completions, number, strict=True)]

    def compute_loss(trainer, model, inputs, *args, **kwargs):
        if model.training:
            given = inputs.get("model_inputs", inputs)
            mask = inputs["grpo_batch"].completion_mask if "grpo_batch" in inputs else inputs["completion_mask"]
            texts = trainer.template.tokenizer.batch_decode(given["input_ids"])
            rows = [int(text.split("R")[-2]) for text, own in zip(texts, mask, strict=True) if own.any()]
            note({"step": trainer.state.global_step + 1, "rows": rows, "tokens": int(given["attention_mask"].sum())})
        return loss(trainer, model, inputs, *args, **kwargs)

    module.GRPOTrainer._generate_completions, module.GRPOTrainer.compute_loss = generate_completions, compute_loss
    tower, Qwen3VLVisionModel.forward = Qwen3VLVisionModel.forward, see
    module.orms["repetition"].__call__ = reward


def without_the_model(plan):
    """Return the lines that `check` can know, since it loads no model and starts no ranks."""
    return [line for line in plan if not re.search("processes share|share_prefix|label_logits|row_losses", line)]


def prompts(lab, count, missing=(), answers=False):
    rows = []
    for number in range(count):
        video = lab.folder / f"{number}.mp4"
        if number not in missing:
            encode(video, indices=range(25 * number, 25 * number + 25))
        row = video_row(number, video)
        rows.append({**row, "messages": row["messages"][: 1 + answers], "number": number})
    return rows


def grpo(lab, rows, plugin=True, **arguments):
    lab.probe(fix_answers_and_rewards)
    return lab.train(rows, plugin, action="rlhf", **{**GRPO, **IN_ORDER, **arguments})


def checked(lab, rows, *flags, **arguments):
    log = lab.trainfeed("check", rows, "--json", *flags, ok=None, **arguments).log
    return json.loads(next(line for line in log.splitlines() if line.startswith('{"format_version"')))


def generations_trained(run):
    return Counter(row for batch in run.notes for row in batch["rows"])


def totals(run):
    return [
        (epoch["trained"], epoch["skipped"], epoch["dropped"], epoch["rows_in_files"]) for epoch in run.lines("epochs")
    ]


def assert_same_update(run, truth, lab):
    from safetensors.numpy import load_file

    before = load_file(lab.model("qwen3vl", True) / "model.safetensors")
    ours, theirs = run.weights(), truth.weights()
    largest = max(np.abs(theirs[name] - before[name]).max() for name in before)
    assert largest > 1e-3
    for name in before:
        np.testing.assert_allclose(ours[name], theirs[name], atol=largest * 1e-3, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_rewards": "batch", "truncation_strategy": "delete"},
        pytest.param({"loss_type": "dapo"}, marks=pytest.mark.slow),
        pytest.param({"advantage_estimator": "reinforce_plus_plus", "loss_type": "dr_grpo"}, marks=pytest.mark.slow),
    ],
    ids=["grpo", "dapo", "reinforce"],
)
@pytest.mark.every_stack
def test_a_group_that_one_rank_cannot_read_leaves_the_update_of_the_other_rows(lab, options):
    """The middle row's group spans both ranks, and only the second rank lacks its video."""
    rows = prompts(lab, 3)
    (lab.folder / "first").mkdir()
    (lab.folder / "1.mp4").rename(lab.folder / "first" / "1.mp4")
    arguments = {**ONE_SGD_STEP, **options, "num_generations": 4, "gradient_accumulation_steps": 2}
    truth = grpo(lab, rows[::2], None, per_device_train_batch_size=4, **arguments)
    rows[1]["videos"] = ["1.mp4"]
    env = {"FOLDER_OF_RANK_0": str(lab.folder / "first")}
    run = grpo(lab, rows, ranks=2, env=env, per_device_train_batch_size=3, **arguments)

    assert run.ledger("row", "action", "reason") == [(2, "skipped", "unreadable video")]
    assert totals(run) == [(2, 1, 0, 3)]
    assert generations_trained(run) == {0: 4, 2: 4}
    assert_same_update(run, truth, lab)
    history = [json.loads((one.output / "checkpoint-1" / "trainer_state.json").read_text()) for one in (run, truth)]
    assert history[0]["log_history"][0]["reward"] == pytest.approx(history[1]["log_history"][0]["reward"])
    assert "2 ranks x batch 3 x accumulation 2 = 12 generations a step" in run.log
    assert run.lines("steps")[0]["tokens"] == sum(batch["tokens"] for batch in run.notes)


@pytest.mark.stacks("old")
@pytest.mark.every_stack
def test_grpo_skips_a_missing_video_in_training_and_in_evaluation(lab):
    """A round is one row, so the second step has nothing to train on."""
    rows = prompts(lab, 3, missing=[1])
    evaluation = {"val_dataset": str(lab.rows_file(rows[1:], "val")), "per_device_eval_batch_size": 4}
    run = grpo(lab, rows, per_device_train_batch_size=2, eval_strategy="epoch", beta=0, **evaluation)

    assert {(line["row"], line["action"], line.get("split")) for line in run.lines("rows")} == {
        (2, "skipped", None),
        (1, "skipped", "eval"),
    }
    assert "1.mp4" in run.log
    assert totals(run) == [(2, 1, 0, 3)]
    assert generations_trained(run) == {0: 2, 2: 2}
    assert len(run.losses) == 2
    assert [(line["used"], line["skipped"]) for line in run.lines("splits")][-1] == (1, 1)
    logged = [json.loads(line) for line in (run.output / "logging.jsonl").read_text().splitlines()]
    assert next(line["eval_reward"] for line in logged if "eval_reward" in line) == 3 * (4 + 5) / 2


@pytest.mark.every_stack
def test_grpo_has_a_true_plan_and_true_totals(lab):
    rows, arguments = prompts(lab, 5), {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run = grpo(lab, rows, num_train_epochs=2, beta=0, **arguments)

    plan, steps = run.summary["plan"], run.lines("steps")
    assert "1 rank x batch 2 x accumulation 2 = 4 generations a step" in run.log
    assert "whole groups cost 1 row an epoch" in run.log
    assert (plan["step_samples"], plan["total_steps"], len(steps)) == (4, 4, 4)
    assert totals(run) == [(4, 0, 1, 5)] * 2
    assert run.ledger("row", "action", "reason") == [(5, "dropped", "GRPO needs whole groups")] * 2
    assert generations_trained(run) == dict.fromkeys(range(4), 4)
    found = checked(lab, rows, **GRPO, num_train_epochs=2, **arguments)
    assert found["ok"]
    assert found["plan"]["text"] == without_the_model(plan["text"])


@pytest.mark.every_stack
def test_generation_rewards_reading_and_the_update_each_have_their_own_time(lab):
    rows, env = prompts(lab, 4), {"REWARD_S": str(REWARD_S), "GENERATION_S": str(GENERATION_S)}
    run = grpo(lab, rows, env=env, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3)
    steps = run.lines("steps")
    assert 0 < run.summary["totals"]["vision_share"] < 1
    assert len(steps) == 3
    parts = ("reading_s", "generation_s", "rewards_s", "prepare_s", "update_s")
    for step in steps:
        assert step["samples"] == 4
        assert step["tokens"] == sum(batch["tokens"] for batch in run.notes if batch["step"] == step["step"])
        assert step["generation_s"] >= GENERATION_S
        assert step["rewards_s"] >= REWARD_S
        assert all(step[name] > 0 for name in (*parts, "tokens_per_s"))
        assert sum(step[name] for name in (*parts, "other_s")) == pytest.approx(step["wall_s"], abs=1e-4)
        assert step["forward_s"] + step["backward_s"] + step["optimizer_s"] <= step["update_s"] + 1e-4
    reads = run.lines("videos")
    assert [(read["step"], read["video"]) for read in reads[:4]] == [
        (1 + n // 2, rows[n]["videos"][0]) for n in range(4)
    ]
    assert steps[0]["reading_s"] >= sum(read["decode_s"] for read in reads[:2]) > 0
    assert min(run.logged("generation_s")) >= GENERATION_S
    assert " on rewards, " in run.log
    page = (run.output / "trainfeed" / "report.html").read_text()
    assert all(f">{label}<" in page for label in ("Reading", "Generation", "Rewards"))


@pytest.mark.slow
@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("ranks", "options", "steps", "trained"),
    [
        (1, {"steps_per_generation": 3, "gradient_accumulation_steps": 2}, 3, 6),
        (1, {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "truncation_strategy": "delete"}, 4, 7),
        (2, {"generation_batch_size": 8, "num_iterations": 2}, 4, 4),
        (2, {"sequence_parallel_size": 2, "attn_impl": "sdpa"}, 3, 6),
    ],
)
def test_check_and_the_run_plan_the_same_rounds(lab, ranks, options, steps, trained):
    if IS_SWIFT_3 and "sequence_parallel_size" in options:
        pytest.skip("its sequence parallelism needs CUDA")
    rows, arguments = prompts(lab, 7, missing=[1]), {"per_device_train_batch_size": 2, **options}
    if "truncation_strategy" in options:  # too long, and not missing
        rows[1].update(videos=rows[0]["videos"], messages=[{"role": "user", "content": "<video>" + "q" * 200}])
        arguments["max_length"] = 200
    run = grpo(lab, rows, ranks=ranks, **arguments)
    found = checked(lab, rows, "--ranks", ranks, **GRPO, **arguments)
    assert [(row["row"], row["action"]) for row in found["rows"]] == [(2, "skipped")]
    assert found["plan"]["text"] == without_the_model(run.summary["plan"]["text"])
    assert (found["plan"]["total_steps"], len(run.lines("steps"))) == (steps, steps)
    assert totals(run) == [(trained - 1, 1, 7 - trained, 7)]
    generations, copies = 2 * options.get("num_iterations", 1), options.get("sequence_parallel_size", 1)
    assert generations_trained(run) == {row: generations * copies for row in range(trained) if row != 1}
    assert sum(step["samples"] for step in run.lines("steps")) == (trained - 1) * generations


@pytest.mark.slow
def test_check_refuses_a_round_that_ms_swift_would_refuse(lab):
    found = checked(lab, prompts(lab, 4), **GRPO, per_device_train_batch_size=3)
    assert "a round of 3 generations" in found["plan"]["refused"]


@pytest.mark.slow
@pytest.mark.every_stack
def test_too_many_bad_prompts_stop_the_run_and_a_resume_within_a_round_continues(lab):
    rows = prompts(lab, 6, missing=[1, 4])
    arguments = {"per_device_train_batch_size": 2, "steps_per_generation": 3, "save_strategy": "steps", "save_steps": 1}
    first = grpo(lab, rows, {"max_bad_rows": 1}, ok=False, **arguments)
    assert "2 rows cannot be used, and max_bad_rows is 1" in first.log
    assert first.checkpoints == [1, 2, 3]
    for step, expected in ((1, {2: 2, 3: 2, 5: 2}), (3, {3: 2, 5: 2})):
        checkpoint = str(first.output / f"checkpoint-{step}")
        resumed = grpo(lab, rows, {"max_bad_rows": 2}, resume_from_checkpoint=checkpoint, **arguments)
        assert generations_trained(resumed) == expected
        assert totals(resumed) == [(4, 2, 0, 6)]


@pytest.mark.slow
@pytest.mark.every_stack
def test_dynamic_sampling_replaces_a_bad_row_and_survives_drawing_one(lab):
    """Its own draws start at the first row again, which is bad."""
    run = grpo(lab, prompts(lab, 4, missing=[0]), per_device_train_batch_size=4, dynamic_sample=True)
    assert run.ledger("row", "action") == [(1, "skipped")]
    assert [batch["rows"] for batch in run.notes] == [[1, 1, 1, 1], [2, 2, 3, 3]]
    assert [read["step"] for read in run.lines("videos")].count(2) == 3  # with the one that step 1 drew


@pytest.mark.every_stack
@pytest.mark.parametrize("lmbda", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_gkd_skips_a_missing_video_and_leaves_the_update_of_the_other_rows(lab, lmbda):
    from safetensors.numpy import load_file, save_file

    teacher = lab.folder / "teacher"
    shutil.copytree(lab.model("qwen3vl", True), teacher)
    weights = load_file(teacher / "model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, teacher / "model.safetensors", {"format": "pt"})
    rows = prompts(lab, 4, missing=[1], answers=True)
    arguments = {"rlhf_type": "gkd", "teacher_model": str(teacher), "teacher_model_type": "qwen3_vl", "lmbda": lmbda}
    arguments.update(ONE_SGD_STEP, **IN_ORDER, max_completion_length=2, gradient_accumulation_steps=4, action="rlhf")
    evaluation = {"val_dataset": str(lab.rows_file(rows[:2], "val")), "eval_strategy": "epoch"}
    run = lab.train(rows, truncation_strategy="delete", per_device_eval_batch_size=2, **evaluation, **arguments)

    assert {(line["row"], line["action"], line.get("split")) for line in run.lines("rows")} == {
        (2, "skipped", None),
        (2, "skipped", "eval"),
    }
    assert totals(run) == [(3, 1, 0, 4)]
    assert run.lines("steps")[0]["tokens"] > 0
    assert (run.lines("steps")[0]["generation_s"] > 0) == bool(lmbda)
    if not lmbda:
        arguments.update(gradient_accumulation_steps=3, eval_strategy="epoch")
        truth = lab.train([rows[0], *rows[2:]], None, val_dataset=str(lab.rows_file(rows[:1], "val")), **arguments)
        assert_same_update(run, truth, lab)
        assert run.logged("eval_loss")[0] == pytest.approx(truth.logged("eval_loss")[0], rel=1e-3)


@pytest.mark.slow
def test_check_plans_ms_swift_s_default_accumulation_for_the_ranks_it_is_given(lab):
    rows = prompts(lab, 2, answers=True)
    assert checked(lab, rows, "--ranks", 4, gradient_accumulation_steps=None)["plan"]["step_samples"] == 16

"""`group_by_video` through each framework's command line, beside the same steps without it."""

import json
from collections import Counter

import numpy as np
import pytest
from support import engines
from support.clips import encode
from support.data import as_pairs, video_row
from support.engines import IN_ORDER, assert_same_weights, merged, rows_of_steps

# Each row's video. Those of `b` are hidden once training starts, and `Q` asks about `a` before it shows it.
VIDEOS = "aaaaacccddbbQQe"
GROUPED = {"group_by_video": 4}
PLAIN = {"share_prefix": False, "label_logits": False, "balance_steps": False}
EXACT = {"max_grad_norm": 1e9, "learning_rate": 0.0, "swift": {"dataset_shuffle": False}}


def note_order_and_gradients(note):
    import os

    import numpy as np
    import pytest
    import torch
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from support.engines import allow_fsdp_on_cpu, hide_videos

    from trainfeed.loader.sampler import ExactBatchSampler

    step, rearranged = AcceleratedOptimizer.step, ExactBatchSampler._rearranged

    def noting_step(optimizer, *args, **kwargs):
        gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in gradients if one is not None]
        note({"gradient": torch.cat([one.flatten() for one in whole]).numpy()})
        return step(optimizer, *args, **kwargs)

    def noting_order(sampler, *args):
        order = rearranged(sampler, *args)
        note({"order": order.tolist()})
        return order if sampler.grouper else np.sort(order)  # ms-swift shuffles a reward model's rows in any case

    AcceleratedOptimizer.step, ExactBatchSampler._rearranged = noting_step, noting_order
    torch.nn.Dropout.forward = lambda _, values: values  # LLaMA-Factory's value head always has it
    if "USE_FLASH" in os.environ:
        from prefix.test_shared_passes import use_flash

        train = transformers.Trainer.train
        transformers.Trainer.train = lambda own, *args: use_flash(pytest.MonkeyPatch(), own.model) or train(own, *args)
    allow_fsdp_on_cpu()
    hide_videos()


def make_rows(lab, videos=VIDEOS):
    """Return rows whose answers differ in length, so that a mean depends on which rows share a batch."""
    rows = []
    for number, letter in enumerate(videos):
        name = "a" if letter == "Q" else letter
        path = lab.folder / f"{name}.mp4"
        if not path.exists():
            encode(path, indices=range(ord(name), ord(name) + 25 * (1 + ord(name) % 2)))
        rows.append(row := video_row(number, path))
        row["messages"][0]["content"] = f"q{number}<video>" if letter == "Q" else f"<video>q{number}"
        row["messages"][1]["content"] += "a" * (number * 7 % 11)
    return rows


def noted(run, name):
    return [note[name] for note in run.notes if name in note]


def side_by_side(lab, rows, ranks, reference, settings=GROUPED, **arguments):
    """Train in groups. Then train the same order as a file, in the configured micro-batches and with no sharing."""
    lab.probe(note_order_and_gradients)
    arguments = merged(EXACT, arguments)
    grouped = lab.train(rows, {**settings, "max_bad_rows": 9}, ranks, **arguments)
    engines.restore_videos(lab.folder)
    in_order = lab.rows_file([rows[index] for index in noted(grouped, "order")[0]], "in_order")
    reference = reference and {**reference, "max_bad_rows": 9}
    plain = lab.train(in_order, reference, ranks, **merged(arguments, IN_ORDER))
    if "action" not in arguments:  # a pair that is a filler keeps its labels
        assert rows_of_steps(grouped) == rows_of_steps(plain)
    assert len(grouped.batches()) < len(plain.batches())
    for ours, theirs in zip(noted(grouped, "gradient"), noted(plain, "gradient"), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)
    assert len(grouped.losses) > 1
    for name in ("loss", "grad_norm", "epoch"):
        assert grouped.logged(name) == pytest.approx(plain.logged(name), rel=1e-5)
    return grouped, plain


def passes_of(run):
    return [rows for ranks in run.rows_by_step().values() for batches in ranks.values() for rows in batches]


@pytest.mark.slow("llamafactory")
def test_a_pass_holds_one_video_and_each_step_has_the_gradient_of_stock(lab):
    videos = VIDEOS.replace("b", "f")
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    run, stock = side_by_side(lab, make_rows(lab, videos), 1, None, **arguments)
    assert len(noted(stock, "gradient")) == 3
    assert run.trained() == Counter(range(len(videos)))
    for rows in passes_of(run):
        assert len({videos[row] for row in rows}) == 1
        assert len(rows) <= (1 if videos[rows[0]] == "Q" else 4)
    assert len(run.batches()) <= 9
    assert sum(not line["shared"] for line in run.lines("videos")) <= len(run.batches())
    steps = run.lines("steps")
    computed = sum(step.get("computed_tokens", step["padded_tokens"]) for step in steps)
    assert computed < 0.8 * sum(step["tokens"] for step in steps)
    assert "group_by_video is on: up to 4 rows share a video" in run.log
    assert run.lines("epochs")[0]["trained"] == len(videos)


@pytest.mark.slow("swift")
@pytest.mark.every_stack
def test_rows_keep_their_weights_on_two_ranks_through_bad_rows_and_balancing(lab):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    rows = make_rows(lab, VIDEOS + "aaaaaaccccbe")
    run, plain = side_by_side(lab, rows, 2, PLAIN, average_tokens_across_devices=True, **arguments)
    assert run.summary["plan"]["balance"]["on"]
    assert run.ledger("row", "action") == [(row, "skipped") for row in (11, 12, 26)]
    assert run.lines("epochs")[0]["trained"] == plain.lines("epochs")[0]["trained"] == len(rows) - 3


@pytest.mark.slow
def test_ranks_with_unequal_passes_keep_their_own_token_counts(lab):
    arguments = {"gradient_accumulation_steps": 4, "average_tokens_across_devices": False, "dataloader_num_workers": 2}
    run, _ = side_by_side(
        lab, make_rows(lab, "aaaaaaaaaaaacdQQbbe"), 2, PLAIN, per_device_train_batch_size=1, **arguments
    )
    assert any(len(set(map(len, ranks.values()))) > 1 for ranks in run.rows_by_step().values())


@pytest.mark.slow
@pytest.mark.swift
def test_padding_free_rows_keep_their_weights(lab):
    lab.environment["USE_FLASH"] = "1"
    arguments = {"padding_free": True, "plant": {"no_flash_attention": True}, "gradient_accumulation_steps": 6}
    side_by_side(lab, make_rows(lab), 1, PLAIN, per_device_train_batch_size=1, **arguments)


@pytest.mark.slow
@pytest.mark.llamafactory
def test_the_tokens_seen_are_those_of_stock(lab):
    arguments = {"gradient_accumulation_steps": 4, "include_num_input_tokens_seen": "non_padding"}
    arguments["save_strategy"] = "epoch"
    run, stock = side_by_side(
        lab, make_rows(lab, "aaaaaaaaaaaacdQQ"), 2, None, per_device_train_batch_size=1, **arguments
    )
    seen = json.loads((run.output / "checkpoint-2" / "trainer_state.json").read_text())["num_input_tokens_seen"]
    assert seen == sum(batch["attention_mask"].sum() for batch in stock.batches())


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "ranks", "batch_size"), [("dpo", 2, 2), ("dpo", 1, 1), ("rm", 1, 2)])
def test_pairs_keep_their_weights(lab, stage, ranks, batch_size):
    rows = as_pairs(lab.framework, make_rows(lab, VIDEOS + "aaaacc"))
    arguments = {"lf": {"stage": stage}, "swift": {"rlhf_type": stage}, "action": "rlhf"}
    arguments.update(per_device_train_batch_size=batch_size, gradient_accumulation_steps=6 // ranks)
    side_by_side(lab, rows, ranks, PLAIN, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_ranks_in_lockstep_split_groups_to_run_equally_many_passes(lab, engine):
    if engine != "fsdp2":
        engines.use_side_packages(lab, "deepspeed")
    arguments = engines.fsdp2(lab) if engine == "fsdp2" else engines.zero(lab, int(engine[-1]))
    arguments.update(per_device_train_batch_size=1, gradient_accumulation_steps=4)
    arguments.update(optim="sgd", learning_rate=0.1, save_strategy="epoch")
    run, plain = side_by_side(lab, make_rows(lab, "aaaaaaaaccccccdbQee"), 2, PLAIN, **arguments)
    assert all(len(set(map(len, ranks.values()))) == 1 for ranks in run.rows_by_step().values())
    assert_same_weights(engines.weights_of(run), engines.weights_of(plain), 1e-6)


@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_the_batch_or_the_setting(lab):
    rows = lab.rows_file(make_rows(lab, "aaaaaaaaccccccddQQeee"))
    saving = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    saving.update(per_device_train_batch_size=1, gradient_accumulation_steps=6)

    def resumed(run, plugin=GROUPED, ranks=1, **changes):
        checkpoint = str(run.output / f"checkpoint-{min(run.checkpoints)}")
        return lab.train(rows, plugin, ranks, resume_from_checkpoint=checkpoint, **{**saving, **changes})

    unbroken = lab.train(rows, GROUPED, **saving)
    steps = rows_of_steps(unbroken)
    assert unbroken.trained(epoch=1) == unbroken.trained(epoch=2) == Counter(range(21))
    assert [steps[step] for step in (1, 2, 3, 4)] != [steps[step] for step in (5, 6, 7, 8)]
    rest = resumed(unbroken)
    assert rest.rows_by_step().items() < unbroken.rows_by_step().items()
    assert_same_weights(rest.weights(), unbroken.weights(), 0)

    off = resumed(unbroken, True, num_train_epochs=1)
    assert off.trained() + Counter(steps[1]) == Counter(range(21))
    on_again = resumed(off, GROUPED, 2, num_train_epochs=1, gradient_accumulation_steps=4)
    assert on_again.trained() + Counter(steps[1] + rows_of_steps(off)[2]) == Counter(range(21))
    assert max(map(len, passes_of(on_again))) > 1


def fail_the_check(note):
    from trainfeed.prefix import self_check

    self_check.why_it_differs = lambda *_: "a fault was planted"


@pytest.mark.slow
def test_without_sharing_the_order_stays_and_no_pass_is_merged(lab):
    lab.probe(fail_the_check)
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "dataloader_num_workers": 1}
    run = lab.train(make_rows(lab, "acacacac"), GROUPED, **arguments)
    assert sorted(rows_of_steps(run).values()) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert list(map(len, passes_of(run))) == [1] * 8
    assert "merges no batches, because share_prefix is off" in run.log


@pytest.mark.slow
def test_what_cannot_be_exact_is_refused_before_the_model_loads(lab):
    rows, pairs = make_rows(lab, "aacc"), as_pairs(lab.framework, make_rows(lab, "aacc"))
    other_loss = {"action": "rlhf", "lf": {"stage": "dpo", "pref_bco_weight": 0.1}, "swift": {"rlhf_type": "orpo"}}
    for given, settings, arguments, because in [
        (rows, {}, {"streaming": True, "max_steps": 1}, "a stream's rows are not known in advance"),
        (rows, {}, {"label_smoothing_factor": 0.1}, "label smoothing"),
        (rows, {"share_prefix": False}, {}, "it needs share_prefix"),
        (pairs, {}, other_loss, "a term of this loss" if lab.is_swift else "BCO's running mean"),
    ]:
        run = lab.train(given, {**GROUPED, **settings}, ok=False, **arguments)
        assert f"group_by_video cannot apply, because {because}" in run.log
        assert "before_model_loads" in run.log  # in the traceback
    checked = lab.trainfeed("check", rows, plugin=GROUPED, ok=False, label_smoothing_factor=0.1)
    assert "group_by_video cannot apply, because label smoothing" in checked.log


@pytest.mark.slow("swift")
def test_check_says_what_it_would_save(lab):
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    run = lab.trainfeed("check", make_rows(lab, "ac" * 8), **arguments)
    assert "would compute fewer videos: 4.0 times with 4, 8.0 times with 8." in run.log
    assert "start with 4 and" in run.log  # 8 would leave one video in a step


@pytest.mark.slow
def test_check_and_the_run_have_the_same_plan_and_the_report_advises_it(lab):
    rows, arguments = make_rows(lab, "ac" * 12), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    checked = lab.trainfeed("check", rows, "--json", "--ranks", "2", plugin=GROUPED, **arguments)
    plan = next(json.loads(line) for line in checked.log.splitlines() if line.startswith("{"))["plan"]
    assert plan["grouping"] == lab.train(rows, GROUPED, 2, **arguments).summary["plan"]["grouping"]
    assert (plan["grouping"]["rows_per_video"], plan["grouping"]["passes"]) == (4, 1)

    off = lab.train(rows, plant={"model_s": 0.3}, **arguments)
    finding = next(found for found in off.summary["findings"] if found["cause"] == "repeated_videos")
    assert ("TRAINFEED_GROUP_BY_VIDEO=4" if lab.is_swift else "{group_by_video: 4}") in finding["advice"][0]

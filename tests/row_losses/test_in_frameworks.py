"""Through the stock command lines, each recorded value is that of the row computed alone, in a run without us."""

import json

import numpy as np
import pytest
from support import engines
from support.clips import encode
from support.data import as_pairs, turns, video_row
from support.engines import IN_ORDER, merged
from support.lab import IS_SWIFT_3, TRANSFORMERS

FROZEN = {"learning_rate": 0.0, "dataloader_num_workers": 0, **IN_ORDER}
ALONE = {**FROZEN, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
CLOSE = {"rel": 1e-5, "abs": 1e-4}  # some versions round what they log
STAGES = {
    "dpo": {"lf": {"stage": "dpo"}, "swift": {"rlhf_type": "dpo"}},
    "orpo": {"lf": {"stage": "dpo", "pref_loss": "orpo"}, "swift": {"rlhf_type": "orpo"}},
    "simpo": {"lf": {"stage": "dpo", "pref_loss": "simpo"}, "swift": {"rlhf_type": "simpo", "cpo_alpha": 0}},
    "rm": {"lf": {"stage": "rm"}, "swift": {"rlhf_type": "rm"}},
    "kto": {"lf": {"stage": "kto"}, "swift": {"rlhf_type": "kto"}},
}


def text_rows(count):
    return [{"messages": turns("q" * (1 + number % 5), 7**number % 10**7)} for number in range(count)]


def rows_of_two_videos(lab, count):
    """On two ranks, each batch of two rows has one video, though the frameworks share the rows differently."""
    videos = [encode(lab.folder / f"{which}.mp4", indices=range(30 * which, 30 * which + 25)) for which in (0, 1)]
    chosen = [videos[number % 2 if lab.is_swift else number // 2 % 2] for number in range(count)]
    return [
        {"messages": turns("<video>" + "why? " * n, 7**n), "videos": [str(video)]} for n, video in enumerate(chosen)
    ]


def evaluating(lab, rows):
    file = lab.rows_file(rows, "held")
    own = {"lf": {"eval_dataset": "held"}, "swift": {"val_dataset": str(file)}}
    return {**own, "eval_strategy": "epoch", "per_device_eval_batch_size": 2}


def by_row(table, column="loss"):
    return table.sort_values("row")[column].tolist()


def step_losses(table, by_tokens):
    """Add the rows up as the framework does: over a step's tokens, or over each micro-batch's and then those."""
    groups = table.assign(total=table.loss * table.tokens).groupby(["step", *([] if by_tokens else ["rank", "batch"])])
    return (groups.total.sum() / groups.tokens.sum()).groupby("step").mean().tolist()


@pytest.mark.every_stack
@pytest.mark.parametrize("settings", [{}, pytest.param({"group_by_video": 4}, marks=pytest.mark.slow, id="grouped")])
def test_rows_that_share_a_prefix_on_two_ranks(lab, settings):
    rows = rows_of_two_videos(lab, 8)
    alone = lab.train(rows, None, **ALONE).losses
    arguments = merged(FROZEN, evaluating(lab, rows[:5]), {"per_device_train_batch_size": 2})
    run = lab.train(rows, {"balance_steps": False, **settings}, 2, gradient_accumulation_steps=2, **arguments)
    table = run.row_losses()
    assert all(step["computed_tokens"] < step["tokens"] for step in run.lines("steps"))
    assert by_row(table) == pytest.approx(alone, **CLOSE)
    assert by_row(table, "tokens") == [by_row(table, "tokens")[0] + len(str(7**n)) - 1 for n in range(8)]
    assert table.is_exact.all() and set(table["rank"]) == {0, 1} and set(table.file) == {str(lab.rows_file(rows))}
    assert step_losses(table, by_tokens=lab.is_swift) == pytest.approx(run.losses, **CLOSE)
    assert table.grad_norm.unique().tolist() == pytest.approx(run.logged("grad_norm"), rel=1e-5)
    assert by_row(run.row_losses("eval").drop_duplicates("row")) == pytest.approx(alone[:5], **CLOSE)


@pytest.mark.every_stack
@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["file", "stream"])
def test_packed_rows_on_two_ranks(lab, streaming):
    if not lab.is_swift and TRANSFORMERS < (5, 0):
        pytest.skip("LLaMA-Factory 0.9.4 refuses neat packing")
    if lab.is_swift and TRANSFORMERS < (4, 54):
        pytest.skip("only flash attention keeps the rows of a pack apart here")
    rows, own = text_rows(16), {"lf": {"neat_packing": True, "cutoff_len": 159}, "swift": {"max_length": 160}}
    alone = lab.train(rows, None, **ALONE).losses
    stream = {"streaming": True, "max_steps": 1, "lf": {"buffer_size": 1}} if streaming else {}
    arguments = merged(ALONE, own, stream, {"packing": True, "plant": {"no_flash_attention": lab.is_swift}})
    run = lab.train(rows, ranks=2, **arguments)
    table = run.row_losses()
    assert table.groupby(["step", "rank"]).size().max() > 1
    assert table.row.is_unique and (streaming or len(table) == len(rows))
    assert table.loss.tolist() == pytest.approx([alone[row - 1] for row in table.row], **CLOSE)
    assert step_losses(table, by_tokens=TRANSFORMERS >= (4, 54)) == pytest.approx(run.losses, **CLOSE)


def differ_from_the_reference(note):
    import torch
    import transformers

    train = transformers.Trainer.train

    def changed(trainer, *args, **kwargs):
        if isinstance(getattr(trainer, "ref_model", None), torch.nn.Module):
            for weight in trainer.ref_model.parameters():
                weight.data.mul_(1.3)
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):  # a value head has one
                module.p = 0.0
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = changed


@pytest.mark.every_stack
@pytest.mark.parametrize("stage", ["dpo", *(pytest.param(name, marks=pytest.mark.slow) for name in [*STAGES][1:4])])
def test_pairs_have_their_margin(lab, stage):
    lab.probe(differ_from_the_reference)
    rows = as_pairs(lab.framework, text_rows(5))
    alone = lab.train(rows, None, action="rlhf", **merged(ALONE, STAGES[stage]))
    arguments = merged(ALONE, STAGES[stage], evaluating(lab, rows[:3]), {"per_device_train_batch_size": 3})
    run = lab.train(rows, action="rlhf", **arguments)
    table, order = run.row_losses(), np.argsort(list(alone.trained(key="input_ids")))  # some trainers always shuffle

    def logged(name):
        return np.array(alone.logged(name))[order].tolist()

    if stage == "rm":  # LLaMA-Factory logs no margin
        assert np.log1p(np.exp(-table.margin)).tolist() == pytest.approx(table.loss.tolist(), rel=1e-5)
    else:
        assert by_row(table, "margin") == pytest.approx(logged("rewards/margins"), **CLOSE)
        assert np.ptp(table.margin) > 1e-3
    if stage == "orpo" and lab.is_swift:  # its NLL term is a mean over the batch's tokens
        assert by_row(table) == pytest.approx(np.subtract(logged("loss"), logged("nll_loss")), **CLOSE)
    else:
        assert by_row(table) == pytest.approx(logged("loss"), **CLOSE)
        assert table.groupby("step").loss.mean().tolist() == pytest.approx(run.losses, **CLOSE)
    assert by_row(run.row_losses("eval").drop_duplicates("row")) == pytest.approx(by_row(table)[:3], **CLOSE)


@pytest.mark.slow
@pytest.mark.every_stack
def test_kto_s_rows_keep_their_own_values_though_the_trainer_sorts_them(lab):
    lab.probe(differ_from_the_reference)
    rows = [{**row, "label": number % 3 == 1} for number, row in enumerate(text_rows(4))]
    run, reordered = (
        lab.train(given, action="rlhf", **merged(ALONE, STAGES["kto"], {"per_device_train_batch_size": 4}))
        for given in (rows, sorted(rows, key=lambda row: not row["label"]))
    )
    table = run.row_losses()
    margins = np.array(by_row(table, "margin"))
    assert margins[1] == pytest.approx(run.logged("rewards/chosen")[0], **CLOSE)
    assert margins[[1, 0, 2, 3]] == pytest.approx(by_row(reordered.row_losses(), "margin"), **CLOSE)
    assert table.loss.mean() == pytest.approx(run.losses[0], **CLOSE)
    assert by_row(table, "tokens") == [5, 5, 6, 7]  # "R343R", the end of the turn and a line break


def reward_by_column(note):
    import transformers

    train = transformers.Trainer.train

    def changed(trainer, *args, **kwargs):
        type(trainer.reward_funcs[0]).__call__ = lambda _, answers, worth, **__: [float(value) for value in worth]
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = changed


@pytest.mark.swift
@pytest.mark.skipif(IS_SWIFT_3, reason="only ms-swift 4 has GRPO here")
def test_grpo_has_each_generation_s_reward_on_two_ranks(lab):
    lab.probe(reward_by_column)
    rows = [{"messages": turns("q", n)[:1], "worth": 10 * n} for n in range(1, 6)]
    grpo = {"rlhf_type": "grpo", "reward_funcs": "repetition", "num_generations": 2, "max_completion_length": 4}
    grpo.update(per_device_train_batch_size=1, gradient_accumulation_steps=2, reward_weights=0.5)
    run = lab.train(rows, ranks=2, action="rlhf", dataloader_num_workers=0, **grpo)
    table = run.row_losses()
    assert table.groupby("row").size().tolist() == [2] * 4 and table.tokens.between(1, 4).all()
    assert table.reward.tolist() == (5.0 * table.row).tolist() and table.loss.isna().all()
    assert table.groupby("step").reward.mean().tolist() == pytest.approx(run.logged("reward"))
    assert run.summary["worst_rows"][0]["row"] == table.row.min()


def two_datasets(lab):
    rows, missing = text_rows(12), video_row(0, lab.folder / "gone.mp4")
    files = [lab.rows_file(rows[:8], "rows"), lab.rows_file([missing, *rows[8:]], "=other <b>")]
    return files, {"lf": {"dataset": "rows,=other <b>"}, "swift": {"dataset": list(map(str, files))}}


def test_data_sets_reach_the_logger_and_the_report_and_a_resume_keeps_each_step_once(lab):
    files, own = two_datasets(lab)
    arguments = merged(own, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2})
    arguments.update(save_strategy="steps", save_steps=2, num_train_epochs=2, dataloader_num_workers=0, kind="qwen3vl")
    run = lab.train(files[0], **arguments)
    table, datasets = run.row_losses(), run.summary["datasets"]
    assert [(one["file"], one["rows"], one["bad_rows"]) for one in datasets] == [
        (str(files[0]), 16, 0),
        (str(files[1]), 8, 1),
    ]
    state = run.output / f"checkpoint-{run.checkpoints[-1]}" / "trainer_state.json"
    history = json.loads(state.read_text())["log_history"]
    for dataset, name in zip(datasets, ("rows", "_other__b_"), strict=True):
        own_rows = table[table.file == dataset["file"]]
        assert dataset["tokens"] == own_rows.tokens.sum()
        assert dataset["loss"] == pytest.approx(np.average(own_rows.loss, weights=own_rows.tokens), rel=1e-5)
        logged = [entry[key] for entry in history if (key := f"dataset_loss/{name}") in entry]
        assert logged == pytest.approx(step_losses(own_rows, by_tokens=True), rel=1e-5)
        assert logged == pytest.approx([point["loss"] for point in dataset["curve"]], rel=1e-5)
    assert [history[-1][f"bad_rows{name}"] for name in ("", "/_other__b_", "/rows")] == [1, 1, 0]
    html = (run.output / "trainfeed" / "report.html").read_text()
    assert "=other <b>" not in html
    assert "=other &lt;b&gt;" in html

    resumed = lab.train(files[0], resume_from_checkpoint=str(run.output / "checkpoint-2"), **arguments)
    assert resumed.output != run.output
    assert resumed.row_losses().equals(table)


@pytest.mark.slow
def test_rows_from_before_an_edit_are_not_taken_for_those_that_have_their_numbers_now(lab):
    rows, arguments = text_rows(12), {**ALONE, "per_device_train_batch_size": 2, "save_strategy": "steps"}
    run = lab.train(rows, save_steps=3, **arguments)
    resumed = lab.train(rows[1:], resume_from_checkpoint=str(run.output / "checkpoint-3"), **arguments)
    table = resumed.row_losses()
    assert table.is_outdated.tolist() == (table.step <= 3).tolist()
    assert {row["row"] for row in resumed.summary["worst_rows"]} <= set(table.row[table.step > 3])
    refused = lab.trainfeed("show", rows[1:], "--run", run.output, "--step", 1, ok=False)
    assert "has changed since the run: it has 11 rows now" in refused.log


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_under_each_engine(lab, engine):
    if engine != "fsdp2":
        engines.use_side_packages(lab, "deepspeed")
    rows = text_rows(8)
    alone = lab.train(rows, None, **ALONE).losses
    lab.probe(allow_fsdp)
    sharded = engines.fsdp2(lab) if engine == "fsdp2" else engines.zero(lab, 3)
    run = lab.train(rows, ranks=2, **merged(ALONE, sharded, {"per_device_train_batch_size": 2}))
    table = run.row_losses()
    assert by_row(table) == pytest.approx(alone, **CLOSE)
    assert table.grad_norm.unique().tolist() == pytest.approx(run.logged("grad_norm"), rel=1e-4)


def hang_in_step_4(note):
    import os
    import signal
    import time

    import transformers

    from trainfeed.row_losses import store

    store.FLUSH_S, fetch = 0.2, transformers.Trainer.get_batch_samples

    def stuck(trainer, *args, **kwargs):
        if trainer.state.global_step == 3:
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGKILL)
        return fetch(trainer, *args, **kwargs)

    transformers.Trainer.get_batch_samples = stuck


@pytest.mark.slow
def test_a_run_that_hangs_and_is_killed_keeps_the_rows_of_both_ranks(lab):
    lab.probe(hang_in_step_4)
    run = lab.train(text_rows(12), ranks=2, ok=False, **ALONE, logging_steps=2)
    assert sorted(run.row_losses().row) == [*range(1, 7)]


def allow_fsdp(note):
    from support.engines import allow_fsdp_on_cpu

    allow_fsdp_on_cpu()


@pytest.mark.slow
@pytest.mark.llamafactory
def test_the_rows_of_a_block_of_text_share_its_loss_and_say_so(lab):
    run = lab.train([{"text": f"R{n}R " * 9} for n in range(8)], stage="pt", cutoff_len=100, **ALONE)
    table = run.row_losses()
    tokens = table.groupby("step").tokens.sum()  # the trainer also counts a block's first token, which has no loss
    assert (step_losses(table, by_tokens=True) * tokens / (tokens + 1)).tolist() == pytest.approx(run.losses, **CLOSE)
    assert not table.is_exact.all() and "cannot see the loss of each single row" in run.log

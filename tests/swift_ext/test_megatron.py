"""Tests Megatron-SWIFT's loop on a CPU: saves, totals, fillers and resuming."""

import importlib.util
import json

import pytest
from support.data import barcodes_in, numbers_in, text_rows, turns, video_rows
from support.lab import TESTS

pytestmark = [
    pytest.mark.swift,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]
KEPT = (
    "model",
    "model_type",
    "template",
    "dataset",
    "output_dir",
    "add_version",
    "use_hf",
    "check_model",
    "logging_steps",
)


def train(lab, rows, plugin=True, ok=True, env=None, **arguments):
    config = {name: value for name, value in lab.config(rows).items() if name in KEPT}
    config.update(save_strategy="epoch", skip_megatron_init=True, padding_free=False, dataloader_num_workers=0)
    config.update(arguments)
    config, settings = lab.switch_on(config, plugin)
    return lab.run(
        ["python", TESTS / "support" / "megatron_on_cpu.py", lab.write(config)],
        config["output_dir"],
        2,
        {**settings, **(env or {})},
        ok=ok,
    )


THREE_EPOCHS = {"micro_batch_size": 4, "global_batch_size": 64, "num_train_epochs": 3}


@pytest.mark.slow
def test_stock_s_epoch_saves_drift(lab):
    assert train(lab, text_rows(1003), None, **THREE_EPOCHS).checkpoints == [15, 30, 45, 46]


def test_epoch_saves_do_not_drift_and_lost_rows_are_named(lab):
    run = train(lab, text_rows(1003), **THREE_EPOCHS)
    assert run.checkpoints == run.summary["plan"]["saves"] == [16, 32, 46]
    assert json.loads((run.output / "checkpoint-16" / "trainfeed_plan.json").read_text())["epoch"] == 1.024
    record = json.loads((run.output / "checkpoint-16" / "trainfeed_video.json").read_text())
    assert (record["framework"], record["limits"]["FPS_MAX_FRAMES"]) == ("ms-swift", 8)
    missed = [row - 1 for row, action in run.ledger("row", "action") if action == "dropped"]
    assert len(missed) == 3 * 3 + 56
    trained = run.trained()
    assert {row: trained[row] + missed.count(row) for row in range(1003)} == dict.fromkeys(range(1003), 3)
    assert [step["samples"] for step in run.lines("steps")] == [64] * 46
    assert min(step["compute_s"] for step in run.lines("steps")) > 0
    assert len(run.logged("data_wait_s")) == 46
    totals = [(line["trained"], line["dropped"], line["rows_in_files"]) for line in run.lines("epochs")]
    assert totals == [(1000, 3, 1003), (1000, 3, 1003), (944, 59, 1003)]
    assert run.summary["framework"] == "Megatron-SWIFT"
    table = run.row_losses()
    assert (table.row - 1).value_counts().to_dict() == trained and table.is_exact.all()
    labels = [row[row != -100] for batch in run.batches() for row in batch["labels"]]
    losses = {numbers_in(row)[0] + 1: row.mean() / 100 for row in labels}
    assert table.loss.tolist() == pytest.approx([losses[row] for row in table.row], rel=1e-5)


def test_video_goes_through_our_reader_and_a_bad_row_gets_a_filler(lab, clip):
    run = train(
        lab,
        video_rows(clip, lab.folder / "gone.mp4", clip, clip),
        micro_batch_size=1,
        global_batch_size=2,
        num_train_epochs=1,
    )
    assert run.trained() == {0: 1, 2: 1, 3: 1}
    assert all(barcodes_in(batch)[0][-1] == 249 for batch in run.batches())
    assert {read["backend"] for read in run.lines("videos")} == {"pyav"}
    assert run.ledger("row", "action") == [(2, "skipped")]


def test_a_streams_passes_are_in_the_ledger_though_a_step_spans_them(lab):
    rows = [*text_rows(5), {"messages": []}]
    run = train(
        lab, rows, save_strategy="steps", streaming=True, micro_batch_size=1, global_batch_size=4, train_iters=3
    )
    assert run.trained() == dict.fromkeys(range(5), 2)
    assert run.ledger("epoch", "row", "action") == [(1, 6, "dropped"), (2, 6, "dropped")]
    assert [(line["step"], line["trained"], line["dropped"]) for line in run.lines("epochs")] == [(2, 5, 1), (3, 5, 1)]


@pytest.mark.slow
def test_a_resume_keeps_the_totals_and_reports_changed_data(lab):
    arguments = {"micro_batch_size": 1, "global_batch_size": 4, "num_train_epochs": 1}
    arguments.update(save_strategy="steps", save_steps=2)
    uninterrupted = train(lab, rows := text_rows(20), **arguments)
    resume = {"RESUME_FROM": str(uninterrupted.output / "checkpoint-2")}
    same = train(lab, rows, env=resume, **arguments)
    assert "Changed since" not in same.log
    assert "Epoch 1: 20 rows trained, 0 skipped, 0 dropped, of 20 in the files" in same.log

    rows[7] = {"messages": turns("edited", 7)}
    other = train(lab, rows, env=resume, **arguments)
    assert "Changed since the checkpoint: the dataset's rows or their order" in other.log
    assert 7 in other.trained()  # so the edited row was not done, and the others are found by their content
    assert "Epoch 1: 20 rows trained, 0 skipped, 0 dropped, of 20 in the files" in other.log


def test_too_many_bad_rows_save_the_step_and_end_the_run(lab, clip):
    arguments = {"micro_batch_size": 1, "global_batch_size": 2, "train_iters": 4, "save_strategy": "steps"}
    rows = video_rows(clip, lab.folder / "gone.mp4")
    run = train(lab, rows, ok=False, plugin={"max_bad_rows": 0}, **arguments)
    assert run.log.count("DataError: 1 row cannot be used") == 2
    assert run.checkpoints == [1]
    assert len(run.lines("steps")) == 1


def test_a_bad_row_in_evaluation_gets_a_filler_and_is_named(lab, clip):
    held = lab.rows_file(video_rows(clip, lab.folder / "gone.mp4", clip, clip), "held")
    arguments = {"micro_batch_size": 1, "global_batch_size": 2, "num_train_epochs": 1, "val_dataset": str(held)}
    run = train(lab, video_rows(clip, clip), **arguments)
    assert run.trained("eval") == {0: 1, 2: 1, 3: 1}
    assert run.ledger("file", "row", "action", "evaluation") == [(str(held), 2, "skipped", True)]
    assert sorted(run.row_losses("eval").row) == [1, 3, 4]


@pytest.mark.slow
def test_check_predicts_the_batch_that_runs_out_of_memory_and_videos_are_fitted(lab, clip):
    def allocate_for_long_batches(note):
        import torch
        from support import spy

        record = spy.record

        def allocating(**event):
            record(**event)
            if event["kind"] == "train" and event["batch"]["input_ids"].size > 200:
                torch.empty(2**50)

        spy.record = allocating

    rows = [*text_rows(11), *video_rows(clip)]
    arguments = {"micro_batch_size": 1, "global_batch_size": 2, "num_train_epochs": 1, "max_length": 256}
    options = {"plugin": {"fit_videos": True}, "env": {"FPS_MAX_FRAMES": "64"}, **arguments}
    checked = lab.trainfeed("check", rows, "--json", "--ranks", "2", attn_impl="sdpa", **options)
    heaviest = json.loads(next(line for line in checked.log.splitlines() if line.startswith("{")))["heaviest_batch"]
    lab.probe(allocate_for_long_batches)
    run = train(lab, rows, ok=False, **options)
    assert f"Rank {heaviest['rank']} ran out of memory in step {heaviest['step']}," in run.log
    assert f"{heaviest['tokens']} tokens; 10 frames of 192x128" in run.log

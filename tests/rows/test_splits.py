"""Evaluation and prediction account for their rows as training does, each with its own totals and limit."""

import json
import shutil

import numpy as np
import pytest
import transformers
from support import engines, toy
from support.clips import encode
from support.data import as_pairs, text_rows, turns, video_row, video_rows
from support.run import json_lines


@pytest.fixture
def short(tmp_path):
    return encode(tmp_path / "short.mp4", indices=range(4), size=(96, 64))


def validation_set(lab, rows):
    file = lab.rows_file(rows, "held")
    return {"lf": {"eval_dataset": "held"}, "swift": {"val_dataset": str(file)}, "per_device_eval_batch_size": 1}


def totals(line):
    return tuple(line[name] for name in ("split", "rows_in_files", "used", "skipped", "dropped", "cut"))


@pytest.mark.llamafactory
def test_an_evaluation_alone_names_its_bad_rows_has_a_limit_and_keeps_the_logs_of_training(lab, short):
    gone = lab.folder / "gone.mp4"
    trained = lab.train(video_rows(short, gone, short))
    logs = {name: trained.lines(name) for name in ("rows", "epochs")}
    assert all(logs.values())

    held = lab.rows_file(video_rows(*[short, gone] * 5), "held")
    arguments = {"do_train": False, "do_eval": True, "dataset": None, "eval_dataset": "held"}
    arguments.update(output_dir=str(trained.output))
    stopped = lab.train(held, ok=False, **arguments)
    assert "5 rows of the eval set cannot be used, and max_bad_rows is 1" in stopped.log
    assert not stopped.logged("eval_loss")

    run = lab.train(held, {"max_bad_rows": 5}, **arguments)
    assert run.trained("eval").keys() == {0, 2, 4, 6, 8}
    assert [(line["row"], line["split"]) for line in run.lines("evaluation/rows")] == [
        (row, "eval") for row in (2, 4, 6, 8, 10)
    ]
    assert [totals(line) for line in run.lines("evaluation/splits")] == [("eval", 10, 5, 0, 5, 0)]
    assert run.log.count("Dropped: row") == 5
    assert {name: run.lines(name) for name in logs} == logs


def test_a_loader_that_splits_batches_names_its_bad_rows_in_training_and_evaluation(lab, short):
    rows = as_pairs(lab.framework, video_rows(short, lab.folder / "gone.mp4", short, short, short))
    arguments = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 2, "action": "rlhf"}
    arguments.update(validation_set(lab, rows), per_device_eval_batch_size=2, eval_strategy="epoch")
    arguments["lf"].update(stage="dpo")
    arguments["swift"].update(rlhf_type="simpo", accelerator_config=json.dumps({"split_batches": True}))
    run = lab.train(rows, True, 2, **arguments)
    assert "does not know this kind of loader" in run.log
    assert {(line["row"], line.get("split")) for line in run.lines("rows")} == {(2, None), (2, "eval")}
    assert np.isfinite(run.logged("eval_loss")).all()


def test_each_split_has_its_own_totals(lab):
    long = [{"messages": turns("long " * 100, number)} for number in range(3)]
    arguments = validation_set(lab, [*long, *text_rows(1)])
    arguments["lf"].update(cutoff_len=200)
    arguments["swift"].update(max_length=200, truncation_strategy="left")
    run = lab.train(text_rows(2), eval_strategy="epoch", **arguments)
    assert "Epoch 1: 2 rows trained, 0 skipped, 0 dropped, of 2 in the files; 0 cut" in run.log
    assert "cut to the length limit" not in run.log
    assert {totals(line) for line in run.lines("splits")} == {("eval", 4, 4, 0, 0, 3)}
    assert run.ledger("action", "evaluation", "split") == [("cut", True, "eval")] * 3


@pytest.mark.llamafactory
def test_rows_that_a_held_out_share_loses_count_there_also_from_a_tokenized_path(lab, short):
    lab.rows_file(video_rows(*[lab.folder / "gone.mp4"] * 10), "broken")
    rows = lab.rows_file(video_rows(*[short] * 10))
    arguments = {"dataset": "rows,broken", "val_size": 0.5, "eval_strategy": "epoch", "per_device_train_batch_size": 8}
    arguments.update(tokenized_path=str(lab.folder / "tokens"))
    for _ in ("saves it", "loads it"):
        run = lab.train(rows, {"max_bad_rows": 10}, **arguments)
        lost = 10 - len(run.trained("eval"))
        assert 0 < lost < 10
        assert {totals(line) for line in run.lines("splits")} == {("eval", 10, 10 - lost, 0, lost, 0)}
        assert run.summary["plan"]["removed"] == {"held out for evaluation": 10, "unreadable video": 10 - lost}


def test_a_validation_set_is_checked_against_its_own_limit_before_step_1(lab, short):
    gone = lab.folder / "gone.mp4"
    arguments = {"eval_strategy": "epoch", **validation_set(lab, video_rows(gone, short, gone))}
    stopped = lab.train(video_rows(*[short] * 4), ok=False, **arguments)
    assert "2 rows of the eval set cannot be used, and max_bad_rows is 1" in stopped.log
    assert not stopped.batches()
    assert stopped.ledger("row", "split") == [(1, "eval"), (3, "eval")]

    run = lab.train(video_rows(gone, gone, short), {"max_bad_rows": 2}, **arguments)  # 4 bad rows in all
    assert run.trained() == {2: 1}
    assert run.trained("eval").keys() == {1}


def spoil_the_video(note):
    """Damage the video after tokenizing, so that the row is found to be bad only when it is read."""
    from pathlib import Path

    import transformers

    original = transformers.Trainer.get_test_dataloader

    def spoil(*args):
        Path("fragile.mp4").write_text("<html>Not found</html>")
        return original(*args)

    transformers.Trainer.get_test_dataloader = spoil


def assert_one_line_for_each_row(lines, label, bad):
    assert [number for number, line in enumerate(lines) if "error" in line] == bad
    for number, line in enumerate(lines):
        if number in bad:
            assert (line["row"], line[label]) == (number + 1, None)
            assert line["error"].startswith("unreadable")
        else:
            assert line[label].strip() == f"R{number}R"


@pytest.mark.llamafactory
def test_predictions_have_one_line_for_each_row_in_order(lab, short):
    engines.use_side_packages(lab, "jieba", "rouge-chinese")
    rows = [{**row, "images": []} for row in video_rows(*[short] * 6)]
    rows[1] = {"messages": turns("<image>q", 1), "videos": [], "images": [str(lab.folder / "gone.png")]}
    rows[3]["videos"] = [str(shutil.copy(short, lab.folder / "fragile.mp4"))]
    arguments = {"do_train": False, "do_predict": True, "predict_with_generate": True, "dataset": None}
    arguments.update(eval_dataset="rows", max_new_tokens=2, per_device_eval_batch_size=2, kind="qwen25vl")
    lab.probe(spoil_the_video)
    run = lab.train(rows, {"max_bad_rows": 1}, 2, ok=False, **arguments)
    assert_one_line_for_each_row(json_lines(run.output / "generated_predictions.jsonl"), "label", [1, 3])
    assert [totals(line) for line in run.lines("evaluation/splits")] == [("predict", 6, 4, 1, 1, 0)]
    assert "2 rows of the predict set cannot be used" in run.log  # only once the file is written


@pytest.mark.swift
@pytest.mark.stacks("old")
def test_generation_skips_a_missing_video_and_writes_one_line_for_each_row(lab, short):
    engines.use_side_packages(lab, "jieba")
    held = video_rows(short, lab.folder / "gone.mp4", short, short, short)
    held[3] = {"messages": turns("<video><video>q", 3), "videos": [str(short)]}  # dropped as it is loaded
    arguments = {"predict_with_generate": True, "max_new_tokens": 2, "eval_strategy": "epoch", "save_steps": 2}
    arguments.update(save_strategy="steps", load_best_model_at_end=False)
    arguments.update(validation_set(lab, [*held, video_row(5, short)]), num_train_epochs=2)
    run = lab.train(video_rows(short, short), {"max_bad_rows": 2}, 2, **arguments)
    lines = json_lines(run.output / "checkpoint-2" / "predict.jsonl")  # a save moves the file
    assert [line["labels"] for line in lines] == ["R0R", None, "R2R", None, "R4R", "R5R"] * 2
    assert [line["row"] for line in lines if "error" in line] == [2, 4] * 2
    assert {totals(line) for line in run.lines("splits")} == {("eval", 6, 4, 1, 1, 0)}


def test_a_callback_on_one_rank_may_iterate_the_evaluation_loader(tmp_path):
    class Peek(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, eval_dataloader, **_):
            if state.is_world_process_zero:
                print("peeked at", next(iter(eval_dataloader))["labels"].tolist())

    def prepare(trainer):
        trainer.eval_dataset = toy.Rows(4)
        trainer.args.eval_strategy = "epoch"
        trainer.add_callback(Peek())

    run = toy.train(tmp_path, toy.Rows(4), 2, prepare=prepare, per_device_eval_batch_size=1, ddp_timeout=20)
    assert "peeked at [[0]]" in run.log


def test_predict_gives_no_other_row_s_output_for_a_skipped_row(tmp_path):
    def prepare(trainer):
        model, rows = trainer.model, toy.Rows(5, {2: [0]})
        forward = model.forward
        model.forward = lambda input_ids, labels: {**forward(input_ids, labels), "logits": input_ids * 10.0}
        output = trainer.predict(rows)
        print("predicted", json.dumps(np.ravel(output.predictions).tolist()))

    run = toy.train(tmp_path, toy.Rows(5), 2, prepare=prepare, per_device_eval_batch_size=2)
    assert run.log.count("predicted [0.0, 10.0, NaN, 30.0, 40.0]") == 2
    assert [(line["row"], line["split"]) for line in run.lines("evaluation/rows")] == [(3, "predict")]

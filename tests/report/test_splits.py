"""Tests that each data split has its own totals and its own loss curve."""

import json
import re

import pytest
import transformers
from support import logs, toy
from support.data import text_rows

from trainfeed import cli
from trainfeed.report import console_text, page, summary
from trainfeed.rows.events import HELD_OUT, OVER_LENGTH, UNREADABLE
from trainfeed.rows.totals import EpochSummary
from trainfeed.runtime.json_files import JsonLinesLog


def rows(action, reason, numbers, epoch=None, **more):
    line = {"action": action, "reason": reason, "why": reason, "file": "a.jsonl", "epoch": epoch, **more}
    return [{**line, "row": number} for number in numbers]


def one_pass(split, step, used, **counts):
    zeros = dict.fromkeys(("skipped", "dropped", "cut", "fitted", "damaged"), 0)
    return {"split": split, "step": step, "rows_in_files": None, "used": used, **zeros, **counts}


def text_of(result):
    return " ".join(re.sub(r"<[^>]+>", " ", page.render(result)).split())


THREE_SPLITS = {
    "rows": [
        *rows("dropped", OVER_LENGTH, range(16)),
        *rows("dropped", HELD_OUT, [90], rows=4),
        *rows("skipped", UNREADABLE, [20], epoch=1, step=2),
        *rows("skipped", UNREADABLE, [20, 21], epoch=2, step=7),
        *rows("dropped", OVER_LENGTH, [1, 2, 3], evaluation=True, split="eval_a"),
        *rows("skipped", UNREADABLE, [1], evaluation=True, split="eval_b", step=5),
        *rows("skipped", UNREADABLE, [1], evaluation=True, split="eval_b", step=10),  # again, after a resume
    ],
    "epochs": [
        {"step": 5 * epoch, **vars(EpochSummary(epoch, True, 100, 80 - epoch, epoch, 20, 0, 0, 0, epoch))}
        for epoch in (1, 2)
    ],
    "splits": [
        one_pass("eval_a", 5, 7, dropped=3, rows_in_files=10),
        one_pass("eval_b", 5, 3, skipped=1),
        one_pass("eval_a", 10, 7, dropped=3, rows_in_files=10),
    ],
}


def test_all_figures_on_a_page_agree_and_no_split_counts_anothers_rows(tmp_path):
    result = logs.write(tmp_path, THREE_SPLITS)
    (finding,) = result["findings"]
    assert finding["title"] == "Epoch 2 misses 18 training rows: 2 skipped and 16 dropped"
    assert finding["evidence"] == [
        f"16 dropped: {OVER_LENGTH}.",
        f"2 skipped: {UNREADABLE}.",
        f"The ledger also counts as dropped 4 rows {HELD_OUT}.",
    ]
    wanted = [
        "2 100 78 2 20 0 0 0 2 All 2 157 3 40",
        f"16 dropped in every epoch: {OVER_LENGTH}",
        f"3 skipped in the whole run: {UNREADABLE}",
        "Used Skipped Dropped Cut Fitted Damaged eval_a step 10 10 7 0 3 0 0 0 eval_b step 5 3 1 0 0 0 0",
        "eval_a: 3 dropped",
        "eval_b: 1 skipped",
    ]
    assert [text for text in wanted if text not in text_of(result)] == []
    assert console_text.of_rows(result)[1:] == [
        "Rows in eval_a at step 10: 7 used, 0 skipped, 3 dropped, 0 cut, 0 damaged.",
        "Rows in eval_b at step 5: 3 used, 1 skipped, 0 dropped, 0 cut, 0 damaged.",
    ]


def test_an_evaluation_line_that_names_no_split_is_of_eval(tmp_path):
    lines = [*rows("skipped", UNREADABLE, [1], epoch=1), *rows("skipped", UNREADABLE, [1, 2], evaluation=True)]
    result = logs.write(tmp_path, {"rows": lines})
    assert {count["split"]: count["rows"] for count in result["rows"]["counts"]} == {"train": 1, "eval": 2}
    assert result["findings"][0]["evidence"] == [f"1 skipped: {UNREADABLE}."]


@pytest.mark.parametrize("given", ["", "v0-1", "v0-1/trainfeed", "v0-1/trainfeed/evaluation/splits.jsonl"])
def test_an_evaluation_without_training_has_a_report_of_its_own(tmp_path, capsys, given):
    folder = tmp_path / "v0-1" / "trainfeed" / "evaluation"
    folder.mkdir(parents=True)
    JsonLinesLog(folder / "splits.jsonl").append([one_pass("predict", 0, 5, skipped=1)])
    JsonLinesLog(folder / "rows.jsonl").append(rows("skipped", UNREADABLE, [2], evaluation=True, split="predict"))
    assert cli.main(["report", str(tmp_path / given), "--trace"]) == 0
    said = capsys.readouterr().out
    assert "No training step ran here" in said and "Rows in predict: 5 used, 1 skipped" in said
    html = (folder / "report.html").read_text()
    assert "predict: 1 skipped" in html and "killed" not in html + said

    logs.write(folder.parent, {})
    assert cli.main(["report", str(tmp_path)]) == 0
    assert f"To see it, report on {str(folder)!r}" in capsys.readouterr().out


def test_a_folder_of_data_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "rows.jsonl").write_text("{}\n")
    assert cli.main(["report", str(tmp_path)]) == cli.FAILED
    assert not (tmp_path / "report.html").exists()


def assert_one_curve_for_each_set(run, checkpoint, names, steps):
    history = json.loads((run.output / checkpoint / "trainer_state.json").read_text())["log_history"]
    result = summary.load(run.output / "trainfeed")
    assert list(result["series"]["eval_sets"]) == names
    for name in names:
        key = f"eval_{name}_loss"
        logged = {entry["step"]: entry[key] for entry in history if key in entry}
        assert list(logged) == steps
        assert {line["step"]: line[key] for line in run.lines("losses") if key in line} == logged
        drawn = {point["step"]: point["loss"] for point in result["series"]["eval_sets"][name]}
        assert drawn == pytest.approx(logged, abs=1e-5)
    html = (run.output / "trainfeed" / "report.html").read_text()
    assert re.findall("</i>Evaluation on (.*?)</span>", html) == names


@pytest.mark.contract
def test_a_dict_of_evaluation_sets_gives_a_curve_for_each_and_a_part_of_a_loss_gives_none(tmp_path):
    def evaluate_two(trainer):
        trainer.eval_dataset = {"short": toy.Rows(1), "long_rows": toy.Rows(4)}
        trainer.args.eval_strategy = transformers.IntervalStrategy.EPOCH
        log = trainer.log
        trainer.log = lambda entry, *more: log({**entry, "eval_nll_loss": 1.0}, *more)  # as DPO's trainer adds it

    arguments = {"num_train_epochs": 2, "save_strategy": "epoch", "learning_rate": 0.1}
    run = toy.train(tmp_path, toy.Rows(4), prepare=evaluate_two, **arguments)
    assert_one_curve_for_each_set(run, "checkpoint-8", ["short", "long_rows"], [4, 8])


@pytest.mark.llamafactory
def test_eval_on_each_dataset_gives_a_curve_for_each(lab):
    config = lab.config(text_rows(2), eval_strategy="steps", eval_steps=1, save_strategy="epoch", trainfeed=True)
    listing = lab.folder / config["dataset_dir"] / "dataset_info.json"
    entries = json.loads(listing.read_text())
    for name, count in (("a", 1), ("b", 3)):
        entries[name] = {**entries[config["dataset"]], "file_name": str(lab.rows_file(text_rows(count), name))}
    listing.write_text(json.dumps(entries))
    config.update(eval_dataset="a,b", eval_on_each_dataset=True)
    run = lab.run(["llamafactory-cli", "train", lab.write(config)], config["output_dir"])
    assert_one_curve_for_each_set(run, "checkpoint-2", ["a", "b"], [1, 2])

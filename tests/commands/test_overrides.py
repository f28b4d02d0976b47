"""The framework's overrides after a config, in training and in our commands."""

import json

import pytest
from support.data import text_rows, video_rows
from support.tuning import START, Machine, tune, values_in

from trainfeed import cli

BLOCK = {"max_bad_rows": 7}


@pytest.mark.llamafactory
@pytest.mark.stacks("old")
def test_true_keeps_the_block_of_settings_and_false_turns_it_off(lab):
    path = lab.write(lab.config(text_rows(2), trainfeed=BLOCK, overwrite_output_dir=True))
    on = lab.run(["llamafactory-cli", "train", path, "trainfeed.timing=false", "trainfeed=true"])
    assert "Other settings: max_bad_rows=7, timing=False" in on.log
    off = lab.run(["llamafactory-cli", "train", path, "trainfeed=false"])
    assert off.trained() == {0: 1, 1: 1}
    assert "[trainfeed]" not in off.log


@pytest.mark.slow
@pytest.mark.llamafactory
@pytest.mark.parametrize("start", ["llamafactory-cli", "python -m llamafactory_ext"])
def test_the_block_stays_in_force_in_the_ranks_that_torchrun_starts(lab, start):
    path = lab.write(lab.config(text_rows(2), trainfeed=BLOCK, ddp_backend="gloo"))
    hook = {"TRAINFEED_NO_HOOK": str(int(start != "llamafactory-cli"))}
    run = lab.run([*start.split(), "train", path, "trainfeed=true"], ranks=2, env=hook, real=True)
    assert "Other settings: max_bad_rows=7" in run.log


@pytest.mark.llamafactory
@pytest.mark.parametrize("action", ["check", "show"])
def test_our_commands_keep_the_block_too(lab, clip, action):
    run = lab.trainfeed(action, video_rows(clip), "trainfeed=true", plugin={"video_sampling": "fast"})
    assert "fast sampling" in run.log


@pytest.mark.parametrize(
    ("override", "added"), [("trainfeed=true", {}), ("trainfeed={timing: false}", {"timing": False})]
)
def test_tune_keeps_the_block_in_its_trials_and_its_configs(tmp_path, override, added):
    (config := tmp_path / "x.yaml").write_text(START.replace("trainfeed: true", f"trainfeed: {BLOCK}"))
    tune(config, tmp_path / "out", machine := Machine(), overrides=[override])
    for values in (*machine.configs, values_in(tmp_path / "out" / "fast.yaml")):
        assert values["trainfeed"] == {**BLOCK, **added}


def test_an_override_can_make_a_config_megatrons(tmp_path):
    (config := tmp_path / "x.yaml").write_text("model: tiny\n")
    assert cli.adapter_of(config, ["--max_length", "9"]).name == "ms-swift"
    assert cli.adapter_of(config, ["--micro-batch-size", "2"]).name == "Megatron-SWIFT"


@pytest.mark.swift
def test_check_tells_megatron_as_tune_does_and_reads_every_override(lab):
    config = lab.config(text_rows(40))
    (checkpoint := lab.folder / "mcore").mkdir()
    (checkpoint / "args.json").write_text(json.dumps({"model": config.pop("model")}))
    path = lab.write({**config, "mcore_model": str(checkpoint), "train_iters": 7, "num_train_epochs": None})

    def plan(*overrides):
        log = lab.run(["trainfeed", "check", path, "--json", *overrides]).log
        return json.loads(next(line for line in log.splitlines() if line.startswith("{")))["plan"]

    assert plan("--global_batch_size", "8")["total_steps"] == 7
    streamed = plan("--streaming", "true", "--train_iters=3")
    assert streamed["total_steps"] == 3
    assert streamed["samples"] is None


@pytest.mark.swift
def test_check_names_a_missing_validation_video_where_evaluation_generates(lab, clip):
    held_out = lab.rows_file(video_rows(clip, lab.folder / "gone.mp4"), "held")
    run = lab.trainfeed(
        "check", video_rows(clip), ok=False, val_dataset=str(held_out), predict_with_generate=True, eval_metric="acc"
    )
    assert run.code == 1
    assert f"row 2 of {str(held_out)!r}: unreadable video" in run.log
    assert "1 row would not be trained" in run.log

"""The whole `tune` command, on a simulated machine."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.tuning import START, Machine, tune, values_in

from swift_ext.commands.tune import SwiftTuneAdapter
from trainfeed import cli
from trainfeed.commands.tune.launch import Launcher
from trainfeed.errors import TrainfeedError


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(START)
    return tmp_path / "mine.yaml"


@pytest.fixture
def tuned(config, tmp_path):
    """Tune a config that names the user's loggers, tokens and checkpoint."""
    theirs = "report_to: wandb\nuse_swanlab: true\npush_to_hub: true\nlogging_dir: logs\ntokenized_path: tokens\n"
    config.write_text(text := START.replace("trainfeed: true\n", theirs + "resume_from_checkpoint: saves/run/c\n"))
    options = {"video_fps": 2.0, "video_maxlen": 64, "cutoff_len": 800, "stage": "sft"}
    machine = Machine(memory=(20, 1, 2), facts={"has_videos": True, "options": options})
    ending = tune(config, out := tmp_path / "out", machine, overrides=["cutoff_len=800"])
    return SimpleNamespace(text=text, machine=machine, ending=ending, out=out)


def test_it_writes_a_fast_and_a_safe_copy_of_the_users_config(config, tuned):
    assert tuned.ending.status == 0
    assert tuned.ending.lines[0] == "fast.yaml is 5.78 times as fast as your config."
    own = {**values_in(config), "trainfeed": True, "cutoff_len": 800}
    geometry = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}
    assert values_in(tuned.out / "fast.yaml") == {**own, **geometry, "disable_gradient_checkpointing": True}
    geometry = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2}
    assert values_in(tuned.out / "safe.yaml") == {**own, **geometry, "disable_gradient_checkpointing": True}


@pytest.mark.parametrize(("override", "steps"), [("seed=1", 60), ("num_train_epochs=0.52", 11), ("max_steps=900", 900)])
def test_it_gives_the_length_of_the_users_own_run(config, tmp_path, override, steps):
    """An epoch has 640 samples, and a step 32."""
    text = "\n".join(tune(config, tmp_path / "out", Machine(), overrides=[override]).lines)
    found = re.search(r"([\d.]+) (m?s) per step.*\n  The whole run of (\d+) steps .* about ([\d.]+) (\w+)", text)
    units = {"ms": 0.001, "s": 1, "min": 60, "h": 3600}
    assert int(found[3]) == steps
    assert float(found[4]) * units[found[5]] == pytest.approx(steps * float(found[1]) * units[found[2]], rel=0.2)


def test_comments_explain_the_changes_the_offers_and_the_margin(tuned):
    fast = (tuned.out / "fast.yaml").read_text()
    assert "per_device_train_batch_size: 32  # tune: was 1; better GPU utilization  # it was all that fitted\n" in fast
    assert "cutoff_len: 800  # tune: was not set; from the command line\n" in fast
    for line in ("video_maxlen: 32", "packing: true", "trainfeed: {video_sampling: fast}"):
        assert f"#     {line}\n" in fast
    assert "margin of 48%" in (tuned.out / "safe.yaml").read_text()


def test_trials_stay_away_from_the_users_files_and_loggers(config, tuned, tmp_path):
    assert config.read_text() == tuned.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.yaml", "out"]
    theirs = {"use_swanlab", "push_to_hub", "logging_dir", "tokenized_path", "resume_from_checkpoint"}
    for trial in tuned.machine.configs:
        assert trial["output_dir"].startswith(str(tuned.out / "trials"))
        assert trial["report_to"] == "none"
        assert not theirs & set(trial)


def test_it_says_when_nothing_is_faster(config, tmp_path):
    ending = tune(config, tmp_path / "out", Machine(overhead_s=0, recomputation=1))
    assert ending.lines[0] == "No faster settings found that give the same result as your config."
    assert (tmp_path / "out" / "fast.yaml").read_text().endswith("#\n" + START)


@pytest.mark.parametrize("how", ["interrupt", "time"])
def test_it_resumes_where_it_was_stopped_and_runs_no_trial_twice(config, tmp_path, how):
    def stop(trial, _):
        if trial.number == 4 and how == "interrupt":
            raise KeyboardInterrupt
        if trial.number == 3 and how == "time":
            trial.seconds = 10**6
            for other in earlier:
                other.seconds = 10**6
        earlier.append(trial)

    earlier, whole, rest = [], Machine(), Machine()
    tune(config, tmp_path / "whole", whole)
    ending = tune(config, out := tmp_path / "out", Machine(spoil=stop))
    assert ending.status == (130 if how == "interrupt" else 0)
    assert "Run the same command again" in ending.lines[-2]
    assert values_in(out / "fast.yaml")["per_device_train_batch_size"] == 16
    tune(config, out, rest, minutes=10**5)
    assert list(map(Machine.settings, rest.configs)) == list(map(Machine.settings, whole.configs[3:]))
    assert values_in(out / "fast.yaml") == values_in(tmp_path / "whole" / "fast.yaml")


def test_a_finished_search_or_one_of_another_config_starts_over(config, tmp_path):
    def stop(trial, _):
        if trial.number == 2:
            raise KeyboardInterrupt

    tune(config, tmp_path / "out", Machine(spoil=stop))
    config.write_text(START + "cutoff_len: 9\n")
    for _ in range(2):
        tune(config, tmp_path / "out", machine := Machine(overhead_s=0, recomputation=1))
        assert machine.settings(machine.configs[0]) == (1, True, False)


def test_a_search_that_cannot_start_leaves_the_last_ones_configs(config, tmp_path):
    tune(config, out := tmp_path / "out", Machine())
    fast = (out / "fast.yaml").read_text()
    with pytest.raises(TrainfeedError, match="Your own config does not run"):
        tune(config, out, Machine(spoil=lambda trial, _: setattr(trial, "outcome", "crashed")))
    assert (out / "fast.yaml").read_text() == fast


def test_a_tuned_config_can_be_tuned_again(config, tmp_path):
    tune(config, tmp_path / "one", Machine())
    tune(tmp_path / "one" / "fast.yaml", tmp_path / "two", Machine())
    text = (tmp_path / "two" / "fast.yaml").read_text()
    assert (text.count("# Run: "), text.count("# Mine.")) == (1, 1)


def test_the_users_launcher_runs_the_trials_and_is_the_one_to_train_with(config, tmp_path):
    def launch(trial, command, *rest):
        commands.append(command)
        Machine()(trial, command, *rest)

    commands = []
    ending = tune(config, tmp_path / "out", launch, launcher="sh 'my job.sh' --file={config} -v")
    assert commands[0] == ["sh", "my job.sh", f"--file={tmp_path}/out/trials/1/config.yaml", "-v"]
    assert f"  Run: sh 'my job.sh' --file={tmp_path}/out/fast.yaml -v" in ending.lines


def test_a_fast_config_is_timed_for_a_share_of_the_time_and_on_all_the_first_ones_steps(config, tmp_path):
    def launch(trial, command, folder, spec, *rest):
        given.append((spec.least_steps, spec.least_s))
        Machine()(trial, command, folder, spec, *rest)

    given = []
    tune(config, tmp_path / "out", launch, minutes=5)
    assert set(given[1:]) == {(8, 3.0)}


def test_several_nodes_need_a_launcher_also_where_the_config_asks_for_them():
    adapter = SwiftTuneAdapter({"ENV": {"NNODES": 2}})
    with pytest.raises(TrainfeedError, match="NNODES is not 1"):
        Launcher.of(None, adapter)
    typed = Launcher.of("swift pt", adapter).typed(Path("a b.yaml"))
    assert typed == """swift pt 'a b.yaml' --custom_register_path "$(trainfeed swift-plugin)\""""


def test_a_trial_that_filled_the_frame_cache_is_run_again(config, tmp_path):
    def cold(trial, _):
        for step in trial.steps if trial.number == 1 else ():
            step.seconds, step.filled_cache = 10 * step.seconds, True

    ending = tune(config, tmp_path / "out", Machine(overhead_s=0, recomputation=1, spoil=cold))
    assert ending.lines[0].startswith("No faster settings found")


def test_when_nothing_fits_it_writes_no_config_and_says_what_would(config, tmp_path):
    config.write_text(START.replace("size: 1", "size: 8").replace("steps: 32", "steps: 4"))
    machine = Machine(memory=(20, 20, 30), facts={"weighting": "batches", "weighting_why": "of the mean"})
    ending = tune(config, tmp_path / "out", machine)
    assert ending.status == 1
    assert "--any-batch" in ending.lines[1]
    assert not list((tmp_path / "out").glob("*.yaml"))
    assert tune(config, tmp_path / "out", machine, any_batch=True).status == 0
    assert "With --any-batch, its result differs" in (tmp_path / "out" / "safe.yaml").read_text()


def test_paths_and_errors_stay_text(tmp_path):
    def crash(trial, config):
        if config.get("flash_attn"):
            trial.outcome, trial.detail = "crashed", "<script>\x1b"

    folder = tmp_path / "<img src=x> $(id)'s\nmodel: other"
    folder.mkdir()
    (folder / "a.yaml").write_text(START)
    ending = tune(folder / "a.yaml", folder / "out", Machine(spoil=crash, facts={"heaviest_rows": "<script>"}))
    page = (folder / "out" / "report.html").read_text()
    assert "&lt;script&gt;\\x1b" in page
    assert not any(part in page for part in ("<script", "<img"))
    assert "model" not in values_in(folder / "out" / "fast.yaml")
    command = next(line for line in ending.lines if "Run: " in line)
    assert shlex.split(command)[1:] == ["llamafactory-cli", "train", str(folder / "out" / "fast.yaml")]


@pytest.mark.parametrize(
    ("name", "out", "more", "message"),
    [
        ("mine.yaml", "saves/run/tuned", "", "is inside the config's output_dir"),
        ("fast.yaml", ".", "", "would be overwritten"),
        ("mine.yaml", ".", "", "has a safe.yaml that tune did not write"),
        ("mine.yaml", "safe.yaml", "", "Cannot write"),
        ("mine.yaml", "out", "streaming: true", "stream's heaviest batch"),
        ("mine.yaml", "out", "stage: ppo", "loop of its own"),
        ("mine.txt", "out", "", "extension"),
    ],
)
def test_what_it_cannot_do_safely_is_refused_before_any_trial(config, tmp_path, name, out, more, message):
    (tmp_path / name).write_text(START + more)
    (tmp_path / "safe.yaml").write_text("kept by hand")
    with pytest.raises(TrainfeedError, match=message):
        tune(tmp_path / name, tmp_path / out, None)
    assert (tmp_path / "safe.yaml").read_text() == "kept by hand"
    assert not (tmp_path / "saves").exists()


@pytest.mark.parametrize("flags", [["--minutes", "0"], ["--minutes", "nan"], ["--margin", "25"], ["--memory", "8GB"]])
def test_a_bad_number_is_named(config, capsys, flags):
    with pytest.raises(SystemExit):
        cli.main(["tune", str(config), *flags])
    assert f"{flags[0]}: must be" in capsys.readouterr().err


def test_with_time_for_one_trial_it_says_that_nothing_else_was_tried(config, tmp_path):
    machine = Machine(spoil=lambda trial, _: setattr(trial, "seconds", 200))
    ending = tune(config, tmp_path / "out", machine, minutes=3)
    assert len(machine.configs) == 1
    assert "Nothing else was tried" in ending.lines[0]
    assert "--minutes 50" in ending.lines[0]

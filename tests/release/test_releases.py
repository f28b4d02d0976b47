"""What worked with each release still works, and all that it stored still opens."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.clips import encode
from support.data import text_rows, video_rows
from support.lab import TESTS
from support.release import COMMITS, ReleaseLab, only_known, unpack

from trainfeed import read_video


def assert_same_training(now, then, after=0):
    assert list(now.rows_by_step().items()) == list(then.rows_by_step().items())[after:]
    assert now.losses == then.losses[after:]
    assert only_known(now.lines("rows"), then.lines("rows")) == then.lines("rows")


def hits(run):
    return [read["cache_hit"] for read in run.lines("videos")]


@pytest.mark.llamafactory  # importing ms-swift changes every Trainer in the process
@pytest.mark.parametrize("version", COMMITS)
def test_a_program_gets_the_same_results(lab, clip, version):
    def results(lab):
        program = Path(__file__).with_name("user_program.py")
        lab.run(["python", program, clip, lab.model("text"), lab.folder / "out"])
        return json.loads((lab.folder / "out" / "results.json").read_text())

    then, now = results(release := ReleaseLab(lab, version)), results(lab)
    assert all(then["names"].values()), "the program must use every public name"
    assert only_known(now, then) == then
    if "0.2.0" in then:  # a reference to bytes that the release wrote
        stored = (release.folder / "out" / "reference.txt").read_text()
        assert read_video(stored, [3]).data.tobytes() == read_video(clip, [3]).data.tobytes()


@pytest.mark.parametrize(
    "version",
    [
        pytest.param("0.1.0", marks=pytest.mark.slow("llamafactory")),
        pytest.param("0.2.0", marks=pytest.mark.slow("swift")),
    ],
)
def test_a_run_of_the_release_is_repeated_resumed_and_reported(lab, version):
    """One test, because starting the release's command line takes most of the time."""
    videos = [encode(lab.folder / f"{n}.mp4", indices=range(50 * n, 50 * n + 25 * (1 + n % 2))) for n in range(6)]
    videos[1].write_text("<html>Not found</html>")
    rows = lab.rows_file(video_rows(*videos))
    arguments = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}  # 3 steps an epoch
    cache, tokens = {"video_cache_dir": str(lab.folder / "frames")}, {"tokenized_path": str(lab.folder / "tokens")}

    release = ReleaseLab(lab, version)
    then = release.train(rows, cache, lf=tokens, save_strategy="steps", save_steps=4, **arguments)
    assert then.trained() == dict.fromkeys((0, 2, 3, 4, 5), 2)
    assert {row for (row,) in then.ledger("row")} == {2}
    assert not all(hits(then))
    lab.plugin_file = release.plugin_file  # a user's copy of the release's file

    assert_same_training(lab.train(rows, **arguments), then)

    stored = lab.train(rows, cache, lf=tokens, **arguments)
    assert_same_training(stored, then)
    assert hits(stored) == [True] * len(hits(then))
    assert lab.is_swift or "Loaded tokenized dataset" in stored.log

    rest = lab.train(rows, cache, lf=tokens, resume_from_checkpoint=str(then.output / "checkpoint-4"), **arguments)
    assert_same_training(rest, then, after=4)
    assert rest.lines("steps")[:4] == then.lines("steps")[:4]
    assert "Epoch 2: 5 rows trained" in rest.log  # the count of step 4 comes from the checkpoint

    summary = then.summary
    for name in ("summary.json", "report.html"):
        (then.output / "trainfeed" / name).unlink()
    printed = lab.run(["trainfeed", "report", then.output]).log
    assert then.summary["verdict"]["text"] in printed
    assert then.summary["verdict"]["cause"] == summary["verdict"]["cause"]
    for part in ("status", "plan", "totals", "mean_step", "rows", "slowest_videos", "phases"):
        assert only_known(then.summary[part], summary[part]) == summary[part]
    assert videos[1].name in (then.output / "trainfeed" / "report.html").read_text()


@pytest.mark.llamafactory
def test_the_fallback_launcher_keeps_its_name(lab):
    config = lab.config(text_rows(2), trainfeed=True)
    run = lab.run(["python", "-m", "llamafactory_ext", "train", lab.write(config)], config["output_dir"])
    assert len(run.lines("steps")) == 2


def test_the_swift_plugin_keeps_its_place(tmp_path):
    """Checkpoints name this path."""

    def place(code):
        command = [sys.executable, "-m", "trainfeed", "swift-plugin"]
        path = Path(subprocess.run(command, cwd=code, capture_output=True, text=True, check=True).stdout.strip())
        assert path.is_file()
        return path.resolve().relative_to(code.resolve())

    assert place(TESTS.parent) == place(unpack(tmp_path / "release"))

"""The README's commands, as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.data import video_rows
from support.run import Run

ROOT = Path(__file__).parents[2]
FEW_STEPS = {"constants": {"trainfeed.commands.tune.trial.probe.MOST_STEPS": 6}}  # or each trial is timed for 100


def commands_in(readme):
    """Return the lines of the block that takes a config from `check` to `report`, without their comments."""
    (block,) = (
        block for block in re.findall(r"```bash\n(.*?)```", (ROOT / readme).read_text(), re.S) if "x.yaml" in block
    )
    return [command for line in block.splitlines() if (command := line.partition("#")[0].strip())]


def words_of(command):
    """Split and expand a command as a shell does."""
    script = f'PATH={Path(sys.executable).parent}:$PATH; printf "%s\\n" {command}'
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()


def test_both_languages_print_the_same_commands():
    assert commands_in("README_zh.md") == commands_in("README.md")
    assert [command.split()[1] for command in commands_in("README.md")] == [
        *("check", "show", "verify", "tune", "train", "sft", "report")
    ]


@pytest.mark.slow("swift")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("search", ["interrupted", pytest.param("whole", marks=pytest.mark.slow)])
def test_the_commands_run_as_printed_and_keep_the_configs_settings(lab, clip, search, monkeypatch):
    def fork_the_trials(note):
        import os

        from support import tuning

        tuning.fork_trials(interrupts=os.environ["SEARCH"] == "interrupted")

    settings = {"video_cache_dir": str(lab.folder / "frames"), "video_cache_gb": 3, "max_bad_rows": 2}
    rows = video_rows(clip, "missing.mp4", clip, "missing.mp4")  # the default limit would stop at the second
    config = lab.config(rows, output_dir="OUTPUT_DIR", lf={"video_maxlen": 4, "trainfeed": settings})
    if lab.is_swift:
        (lab.folder / "mine.py").write_text("import os\nos.environ['TRAINFEED_SAVE_EVERY_EPOCHS'] = '0.5'\n")
        config["ENV"] = {f"TRAINFEED_{name.upper()}": value for name, value in settings.items()}
        config["custom_register_path"] = "mine.py"
    else:
        settings["save_every_epochs"] = 0.5
    (lab.folder / "x.yaml").write_text(yaml.safe_dump(config))
    lab.probe(fork_the_trials)
    monkeypatch.setattr("support.lab._TIMEOUT_S", 600)
    lab.environment["SEARCH"] = search  # a whole search takes too long for CI
    statuses = {"check": 1, "tune": 130 if search == "interrupted" else 0}

    runs = {}
    for command in commands_in("README.md"):
        program, action = command.split()[:2]
        if program in ("trainfeed", "swift" if lab.is_swift else "llamafactory-cli"):
            runs[action] = run = lab.run(words_of(command), plant=FEW_STEPS, ok=None, name=action)
            assert run.code == statuses.get(action, 0), run.log

    for action in ("check", "show", "verify", "tune"):
        assert runs[action].log.lstrip().startswith("[trainfeed] "), "it says at once what it is doing"
    assert "2 rows would not be trained" in runs["check"].log
    assert "Training will stop" not in runs["check"].log
    assert (lab.folder / "rows.html").exists()
    assert "The runs agree" in runs["verify"].log
    trained = runs["sft" if lab.is_swift else "train"]
    assert trained.trained() == {0: 1, 2: 1}
    assert "raw frame cache of 3 GB" in trained.log
    assert "max_bad_rows=2, save_every_epochs=0.5" in trained.log
    assert len(Run(lab.folder, lab.folder / "OUTPUT_DIR", 0, "").checkpoints) == 2
    assert "report.html" in runs["report"].log

"""Slow commands print at once what they are doing, and repeat it."""

import subprocess
import sys
import time

import pytest

from trainfeed.commands import progress
from trainfeed.commands.tune import launch
from trainfeed.commands.tune.records import Trial, TrialSpec


@pytest.mark.parametrize("action", ["check", "show", "prepare", "verify", "tune"])
def test_the_first_line_comes_before_torch_is_imported(tmp_path, action):
    (tmp_path / "torch.py").write_text("import os\nos._exit(7)\n")
    code = f"import sys; from trainfeed import cli; cli.main([{action!r}, 'x.yaml'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "")
    assert done.stderr.startswith("[trainfeed] ")


def test_a_task_is_repeated_until_it_ends(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LEAST_GAP_S", 0.01)
    printed = ""
    with progress.doing("Loading the data"):
        while printed.count("still loading the data (") < 2:
            time.sleep(0.01)
            printed += capsys.readouterr().err
    assert printed.startswith("[trainfeed] Loading the data\n")


def test_a_trial_says_how_far_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LEAST_GAP_S", 0.01)
    script = f"""sleep 0.5; echo '{{"format_version": 1, "doing": "in step 2"}}' > {tmp_path}/events.jsonl; sleep 2"""
    launch.run(Trial({}), ["sh", "-c", script], tmp_path, TrialSpec(1, None, 1, 0), 100, 100)
    printed = capsys.readouterr().err
    assert 0 < printed.index("loading the model and the data (") < printed.index("in step 2 (")

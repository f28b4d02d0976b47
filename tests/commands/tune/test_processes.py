"""However a trial or `tune` ends, nothing is left running. The trials here are small programs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from trainfeed.commands.tune import launch
from trainfeed.commands.tune.records import Trial, TrialSpec

# Like a rank under torchrun, the grandchild has a session of its own. Like a loader's worker, it loses its parent.
LEAVES_AN_ORPHAN = """
import os, signal, sys, tempfile, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open(sys.argv[1] + ".part", "w") as file:
            print(os.getpid(), tempfile.mkdtemp(), file=file)
        os.rename(sys.argv[1] + ".part", sys.argv[1])
        time.sleep(200)
    os._exit(0)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


def command(folder, then, first=""):
    return [sys.executable, "-S", "-c", first + LEAVES_AN_ORPHAN + then, str(folder / "orphan")]


def is_gone(folder):
    pid, temporary = (folder / "orphan").read_text().split()
    return not psutil.pid_exists(int(pid)) and not Path(temporary).exists()


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("then", "outcome", "detail"),
    [
        ("raise ValueError('no such template')", "crashed", "ValueError: no such template"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed", "status was 139"),
        ("raise RuntimeError('CUDA out of memory. Tried to')", "out of memory", "before the first step"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "out of memory", ""),
        ("", "crashed", "ended without a measurement"),
    ],
)
def test_a_trial_that_fails_is_explained(tmp_path, then, outcome, detail):
    launch.run(trial := Trial({}), command(tmp_path, then), tmp_path, TrialSpec(1, None, 1, 0), 100, 100)
    assert trial.outcome == outcome
    assert detail in trial.detail
    assert is_gone(tmp_path)


@pytest.mark.parametrize(
    ("limit_s", "patience_s", "said", "outcome"),
    [(100, 10, "", "hung"), (10, 100, "", "out of time"), (100, 10, "Waiting for a.mp4: MemoryError", "out of memory")],
)
def test_a_trial_that_goes_on_too_long_is_ended(tmp_path, monkeypatch, limit_s, patience_s, said, outcome):
    class Clock:
        sleep = time.sleep

        @staticmethod
        def monotonic():
            return 20 * (tmp_path / "orphan").exists()

    monkeypatch.setattr(launch, "time", Clock)
    words = command(tmp_path, "time.sleep(200)", first=f"print({said!r}, flush=True)")
    launch.run(trial := Trial({}), words, tmp_path, TrialSpec(1, None, 1, 0), limit_s, patience_s)
    assert trial.outcome == outcome
    assert is_gone(tmp_path)


def test_a_launcher_that_does_not_exist_is_named(tmp_path):
    launch.run(trial := Trial({}), [str(tmp_path / "absent")], tmp_path, TrialSpec(1, None, 1, 0), 100, 100)
    assert "absent': No such file" in trial.detail


def test_killing_tune_ends_its_trial(tmp_path):
    program = (
        "import os, sys, time; from trainfeed.commands.tune.trial import supervisor\n"
        "with supervisor.supervised(sys.argv[1:], os.environ, os.devnull): time.sleep(200)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, *command(tmp_path, "time.sleep(200)")], env=os.environ
    ) as tune:
        wait_for((tmp_path / "orphan").exists)
        assert not is_gone(tmp_path)
        tune.kill()
    wait_for(lambda: is_gone(tmp_path))

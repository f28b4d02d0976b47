"""`trainfeed doctor`, `trainfeed swift-plugin`, and the messages for a bad config."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from trainfeed import cli
from trainfeed.commands import doctor


def test_doctor_knows_the_bad_combinations():
    lines = list(
        doctor.check_versions(
            {"ms-swift": "4.6.0", "datasets": "4.0.0", "torch": "2.9.1+cu128", "av": "99.0", "transformers": "4.44.0"}
        )
    )
    problems = [line.text for line in lines if line.level == "problem"]
    assert [text.split(":")[0].split(" is ")[0] for text in problems] == [
        "transformers 4.44.0",
        "ms-swift 4.6.0 with datasets 4.0.0",
    ]
    assert any("Conv3d" in line.text for line in lines)
    assert any("av 99.0 is newer" in line.text for line in lines)


def test_doctor_runs_where_the_heavy_packages_are_broken(tmp_path):
    for name in ("torch", "av", "numpy", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libcudart is gone')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "trainfeed", "doctor"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1
    assert done.stderr.startswith("[trainfeed] Loading torch")
    assert "Traceback" not in done.stderr
    assert "does not load: OSError: libcudart is gone" in done.stdout
    assert "ok      the start-up hook runs" in done.stdout


def test_the_swift_plugin_is_alone_in_its_folder_and_survives_without_the_package(capsys):
    assert cli.main(["swift-plugin"]) == 0
    plugin = Path(capsys.readouterr().out.strip())
    assert list(plugin.parent.glob("*.py")) == [plugin]
    done = subprocess.run([sys.executable, "-IS", plugin], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "trainfeed is not installed, so it stays off.\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read the config"),
        ("a: [", "cannot be parsed"),
        ("- 1", "must be a mapping"),
        ("a: 1", "has neither"),
    ],
)
def test_a_bad_config_is_named(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "x.yaml").write_text(text)
    assert cli.main(["check", str(tmp_path / "x.yaml")]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "x.yaml" in error

"""The package, installed outside the checkout, beside this stack's frameworks."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from support.data import video_rows

pytestmark = pytest.mark.e2e
ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "venv"
        venv.create(self.home)
        self.python, (self.site,) = self.home / "bin" / "python", self.home.glob("lib/*/site-packages")
        # Plain paths, whose own .pth files do not run, so the checkout's editable install stays out of sight.
        frameworks = f"{sysconfig.get_path('purelib')}\n{Path(torch.__file__).parents[1]}\n"
        (self.site / "frameworks.pth").write_text(frameworks)

    def run(self, *command):
        variables = {**os.environ, "PYTHONPATH": "", "PATH": f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def pip(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def install(self, origin):
        offline = ["--no-deps", "--no-build-isolation", "--no-index"]
        if origin == "wheel":
            self.run(sys.executable, "-m", "pip", "wheel", *offline, ROOT)
        [package] = self.folder.glob("*.whl") if origin == "wheel" else [f"git+{ROOT.as_uri()}"]
        self.pip("install", *offline, "--ignore-installed", package)


@pytest.mark.slow("swift")
def test_a_wheel_works_and_uninstalls_cleanly(framework, tmp_path):
    there = Environment(tmp_path)
    before = set(there.home.rglob("*"))
    there.install("wheel")
    assert there.run("trainfeed", "swift-plugin").startswith(str(there.site))
    data_files = [*ROOT.glob("trainfeed/**/*.j2"), ROOT / "trainfeed" / "py.typed"]
    assert [file for file in data_files if not (there.site / file.relative_to(ROOT)).exists()] == []
    assert "trainfeed_hook" in there.run(there.python, "-c", "import sys; print(sys.meta_path)")
    there.pip("uninstall", "--yes", "trainfeed")
    assert set(there.home.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_and_each_command_run(lab, clip, origin):
    there = Environment(lab.folder)
    there.install(origin)
    assert there.run("trainfeed", "swift-plugin").startswith(str(there.site))
    assert "problem" not in there.run("trainfeed", "doctor")

    table = there.run("trainfeed", "demo", "--framework", lab.framework, "--seconds", "2", "--folder", "demo")
    assert all(title in table for title in ("stock reader", "trainfeed, fast", "data wait"))
    assert "finished, at step" in there.run("trainfeed", "report", "demo/run_1", "--trace")

    config = lab.write(lab.config(video_rows(*[clip] * 8)))
    assert "8 rows to train on" in there.run("trainfeed", "check", config)
    there.run("trainfeed", "prepare", config)
    there.run("trainfeed", "show", config, "--out", "rows.html")
    there.run("trainfeed", "check", config, "--out", "clean")
    assert "agree" in there.run("trainfeed", "verify", config, "--steps", "1")
    assert "loss" in there.run("trainfeed", "show", "demo/run_1.yaml", "--run", "demo/run_1", "--step", "1")
    there.run("trainfeed", "tune", config, "--minutes", "1.5", "--out", "tuned")
    written = [
        "demo/run_1/trainfeed/trace.json",
        "rows.html",
        "clean/bad_media.txt",
        "tuned/fast.yaml",
        "tuned/safe.yaml",
        "tuned/report.html",
    ]
    assert [name for name in written if not (lab.folder / name).exists()] == []

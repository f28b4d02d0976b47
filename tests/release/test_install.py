"""A wheel, built and installed outside the checkout, beside this stack's frameworks."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.e2e
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("with_demo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_wheel_works_and_uninstalls_cleanly(framework, tmp_path, with_demo):
    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    venv.create(home := tmp_path / "venv")
    python, (site,) = home / "bin" / "python", home.glob("lib/*/site-packages")
    # Plain paths, whose own .pth files do not run, so the checkout's editable install stays out of sight.
    (site / "frameworks.pth").write_text(f"{sysconfig.get_path('purelib')}\n{Path(torch.__file__).parents[1]}\n")
    before = set(home.rglob("*"))
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ROOT)
    run(*pip, "install", "--no-deps", "--no-index", "--ignore-installed", *tmp_path.glob("*.whl"))
    assert run(home / "bin" / "trainfeed", "swift-plugin").startswith(str(site))
    assert all((site / "trainfeed" / name).exists() for name in ("py.typed", "report/report.html.j2"))
    assert "trainfeed_hook" in run(python, "-c", "import sys; print(sys.meta_path)")

    if with_demo:
        table = run(home / "bin" / "trainfeed", "demo", "--framework", framework, "--seconds", "2", "--folder", "demo")
        assert all(title in table for title in ("stock reader", "trainfeed, fast", "data wait"))
        assert (tmp_path / "demo" / "run_1" / "trainfeed" / "report.html").exists()
    run(*pip, "uninstall", "--yes", "trainfeed")
    assert set(home.rglob("*")) == before

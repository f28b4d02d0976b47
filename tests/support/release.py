"""Runs the code of an earlier release, taken from git history."""

import shutil
import subprocess

import pytest

from support.lab import PLUGIN, TESTS, Lab

COMMITS = {"0.1.0": "f47d1e37f58b238247bce89581b91cf99182a24b", "0.2.0": "579381819a9284bdf38dff234d93975b2b32465d"}
_SOURCE = ["trainfeed", "llamafactory_ext", "swift_ext", "trainfeed_hook*"]


def unpack(folder, release="0.1.0"):
    archive = subprocess.run(["git", "archive", COMMITS[release], *_SOURCE], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"Release {release} is not in this checkout. Run `git fetch --unshallow`.\n{archive.stderr.decode()}"
        )
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class ReleaseLab(Lab):
    """Starts each command in a new interpreter, since the fork server has today's code in it."""

    def __init__(self, lab, release="0.1.0"):
        super().__init__(lab.framework, lab.folder / "release", lab.model)
        self.code = unpack(self.folder / "code", release)
        self.plugin_file = shutil.copy(self.code / PLUGIN.relative_to(TESTS.parent), self.folder / "my_plugin.py")

    def run(self, command, output=None, ranks=1, env=None, plant=None, ok=True, real=True, name=None):
        # Python leaves bytecode beside each module that it imports, which shows whose code ran.
        bytecode = self.code / "trainfeed" / "__pycache__"
        shutil.rmtree(bytecode, ignore_errors=True)
        paths = f"{TESTS / 'support' / 'site'}:{self.code}:{TESTS}"
        env = {**(env or {}), "PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
        run = super().run(command, output, ranks, env, plant, ok, True, name)
        assert list(bytecode.glob("settings.*.pyc")), "The release's code did not run."
        return run


def only_known(now, then):
    """`now` without the fields that were added after `then`, at any depth. Lists keep their length."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: only_known(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [only_known(*pair) for pair in zip(now, then, strict=True)]
    return now

"""The start-up hook waits for an import, and costs other programs nothing."""

import importlib
import os
import subprocess
import sys

import pytest

import trainfeed_hook


def python(code, **environ):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env={**os.environ, **environ})
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield "watched"
    sys.modules.pop("watched", None)


def test_before_import_after_import_and_cancelled(module):
    seen = []
    trainfeed_hook.when_imported(module, lambda found: seen.append(("before", found.VALUE)))
    trainfeed_hook.when_imported(module, lambda found: seen.append(("second", found.VALUE)))
    trainfeed_hook.when_imported(module, seen.append)()
    assert type(importlib.import_module(module).__loader__).__name__ == "SourceFileLoader"
    trainfeed_hook.when_imported(module, lambda found: seen.append(("after", found.VALUE)))
    importlib.reload(sys.modules[module])
    assert sorted(seen) == [("after", 1), ("before", 1), ("second", 1)]


def test_other_programs_import_only_the_hook():
    code = "import sys; print(sorted(name for name in sys.modules if 'trainfeed' in name or name in ('torch', 'av')))"
    assert python(code).stdout == "['trainfeed_hook']\n"
    assert (
        python(f"import trainfeed; {code}").stdout
        == "['trainfeed', 'trainfeed._version', 'trainfeed.errors', 'trainfeed_hook']\n"
    )


def test_the_kill_switch():
    code = "import sys; print(any(type(finder).__module__ == 'trainfeed_hook' for finder in sys.meta_path))"
    assert (python(code).stdout, python(code, TRAINFEED_NO_HOOK="1").stdout) == ("True\n", "False\n")


def test_a_broken_hook_cannot_break_the_interpreter(tmp_path):
    (tmp_path / "trainfeed_hook.py").write_text("raise RuntimeError")
    done = python("print('alive')", PYTHONPATH=str(tmp_path))
    assert (done.stdout, done.stderr) == ("alive\n", "")

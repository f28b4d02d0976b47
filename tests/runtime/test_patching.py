"""Tests the wrappers that `Patches` makes."""

import shutil
import sys
from types import ModuleType, SimpleNamespace

import pytest

from trainfeed.errors import HookError
from trainfeed.runtime.patching import Patches


def step(name):
    return lambda original, text: f"{name}({original(text)})"


def test_a_call_enters_the_steps_in_the_order_given_and_skips_those_that_do_not_apply():
    owner = SimpleNamespace(work=str.upper)
    with Patches() as patches:
        patches.wrap(owner, "work", step("first"), None, False, step("second"))
        assert owner.work("a") == "first(second(A))"
    assert owner.work is str.upper


def test_nothing_is_patched_where_no_step_applies():
    owner, patches = SimpleNamespace(work=str.upper), Patches()
    patches.wrap(owner, "work", None, False)
    assert owner.work is str.upper and not patches.names


def test_a_library_s_function_can_be_wrapped_for_one_module_alone():
    module, stock = ModuleType("user"), shutil.which
    module.shutil = shutil
    with Patches() as patches:
        patches.wrap_inside(module, "shutil", "which", step("ours"))
        assert module.shutil.which("no such program") == "ours(None)"
        assert shutil.which is stock and module.shutil.copy is shutil.copy
    assert module.shutil is shutil


def test_a_module_that_imports_the_function_by_name_is_refused():
    module = ModuleType("user")
    module.which = shutil.which
    with pytest.raises(HookError, match=r"needs user\.shutil"):
        Patches().wrap_inside(module, "shutil", "which", step("ours"))


def test_a_run_inside_a_run_also_gets_its_wrapper():
    module = ModuleType("user")
    module.shutil = shutil
    with Patches() as outer, Patches() as inner:
        outer.wrap_inside(module, "shutil", "which", step("outer"))
        inner.wrap_inside(module, "shutil", "which", step("inner"))
        assert module.shutil.which("no such program") == "inner(outer(None))"
    assert module.shutil is shutil


def test_one_finder_serves_all_waiting_patches_in_order_and_leaves_with_the_last(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("work = str.upper\n")
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.meta_path)
    with Patches() as patches:
        patches.wrap_on_import("watched", "work", step("first"))
        with Patches() as undone:
            undone.wrap_on_import("watched", "work", step("undone"))
        patches.wrap_on_import("watched", "work", step("second"))
        patches.wrap_on_import("watched", "absent", step("absent"), is_optional=True)
        patches.wrap_on_import("never_imported", "work", step("never"))
        assert len(set(sys.meta_path) - before) <= 1
        assert __import__("watched").work("a") == "second(first(A))"
    assert set(sys.meta_path) == before
    del sys.modules["watched"]


def test_a_method_is_wrapped_once_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("class Tool:\n    work = staticmethod(str.upper)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with Patches() as patches:
        patches.wrap_on_import("imported_late", "Tool.work", step("ours"))
        assert "imported_late" not in sys.modules
        tool = __import__("imported_late").Tool
        assert tool.work("a") == "ours(A)"
    assert tool.work("a") == "A"
    del sys.modules["imported_late"]

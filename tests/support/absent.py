"""Lets the device tests import trainfeed where its video libraries are not installed, and cannot be.

trainfeed imports them at once, though these tests decode nothing. Any use of one still fails.
"""

import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

_HIDES_ALL = "LAB_HIDE_VIDEO_LIBRARIES" in os.environ  # so that CI, which has them, tries this too
MISSING = [name for name in ("av", "natsort", "indexed_gzip") if _HIDES_ALL or not find_spec(name)]


class _Absent(type):
    """A class that can be named in an annotation or an `except`, and cannot be called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (Exception,), {})

    def __call__(cls, *args, **kwargs):
        raise ModuleNotFoundError(f"{cls.__name__} was called, but its package is not installed.")


class _Finder:
    """Finds and loads the missing packages and their modules, with nothing in them but absent classes."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in MISSING else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__version__ = "0"
        module.__getattr__ = functools.partial(getattr, _Absent(module.__name__, (), {}))


def import_trainfeed():
    if not MISSING:
        return
    importlib.import_module("transformers.trainer")  # first, so that it sees them as absent
    sys.meta_path.insert(0, finder := _Finder())
    try:
        importlib.import_module("trainfeed.trainer.attachment")
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] in MISSING]:
            del sys.modules[name]

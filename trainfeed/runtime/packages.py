"""Finds modules and attributes in other packages, and names the package and version when one is missing."""

import importlib
import importlib.metadata
import traceback
from types import FrameType, ModuleType
from typing import Any

from trainfeed.errors import HookError

_DISTRIBUTIONS = {"swift": "ms-swift"}


def version_of(package: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    try:
        return importlib.metadata.version(_DISTRIBUTIONS.get(package, package))
    except importlib.metadata.PackageNotFoundError:
        return None


def release(package: str) -> tuple[int, int]:
    """Return the first two numbers of the version of a package that can be imported."""
    major, minor = importlib.import_module(package).__version__.split(".")[:2]
    return int(major), int(minor)


def module(*names: str) -> ModuleType:
    """Import and return the first of `names` that exists, since modules move between versions."""
    for name in names:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not (name + ".").startswith(f"{error.name}."):  # it exists, but one of its own imports fails
                raise
    raise _missing(names[0], f"the module {names[0]}")


def require(owner: object, name: str) -> Any:
    """Return an attribute like `getattr`, but raise HookError if it is missing."""
    if not hasattr(owner, name):
        raise _missing(label(owner), f"{label(owner)}.{name}")
    return getattr(owner, name)


def label(owner: object) -> str:
    """Return the dotted name of a module, of a class, or of an object's class."""
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def raised_in(error: BaseException) -> FrameType:
    """Return the frame that raised an error. It tells apart a library's errors that have the same type."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame


def _missing(dotted_name: str, point: str) -> HookError:
    package = dotted_name.partition(".")[0]
    name = _DISTRIBUTIONS.get(package, package)
    return HookError(
        f"trainfeed needs {point}, which {name} {version_of(package) or '(not installed)'} does not have. "
        "Install a version from trainfeed's support table (`trainfeed doctor` lists them), or switch trainfeed off."
    )

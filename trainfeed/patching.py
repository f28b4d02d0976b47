"""Every change to foreign code goes through here, so that each is applied once, can be listed, and can be undone."""

import functools
import importlib
import importlib.metadata
import inspect
import sys
import types
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import trainfeed_hook
from trainfeed.errors import HookError

Original = Callable[..., Any]
Wrapper = Callable[..., Any]  # called with the original, then the original's arguments
_ABSENT = object()
_DISTRIBUTIONS = {"swift": "ms-swift"}


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    previous: Any
    by: Any
    permanent: bool

    def undo(self) -> None:
        if isinstance(self.owner, MutableMapping):
            self.owner.pop(self.name) if self.previous is _ABSENT else self.owner.update({self.name: self.previous})
        elif self.previous is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)


_patches: list[_Patch] = []
_cancel_waits: list[Callable[[], None]] = []


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTIONS.get(package, package))
    except importlib.metadata.PackageNotFoundError:
        return None


def _missing(package: str, point: str) -> HookError:
    name = _DISTRIBUTIONS.get(package, package)
    return HookError(
        f"trainfeed needs {point}, which {name} {version_of(package) or '(not installed)'} does not have. "
        "Install a version from trainfeed's support table (`trainfeed doctor` lists them), or switch trainfeed off."
    )


def module(*names: str) -> Any:
    """Import the first that exists: hook points move between versions."""
    for name in names:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not (name + ".").startswith(f"{error.name}."):
                raise
    raise _missing(names[0].partition(".")[0], f"the module {names[0]}")


def require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        label = _label(owner)
        raise _missing(label.partition(".")[0], f"{label}.{name}")
    return getattr(owner, name)


def _label(owner: Any) -> str:
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def _set(owner: Any, name: str, value: Any, by: Any, permanent: bool = False) -> _Patch:
    if isinstance(owner, MutableMapping):
        patch = _Patch(owner, name, owner.get(name, _ABSENT), by, permanent)
        owner[name] = value
    else:
        patch = _Patch(owner, name, vars(owner).get(name, _ABSENT), by, permanent)
        setattr(owner, name, value)
    return patch


def _is_applied(owner: Any, name: str, by: Any) -> bool:
    return any(patch.owner is owner and patch.name == name and patch.by is by for patch in _patches)


def _wrapped(owner: Any, name: str, wrapper: Wrapper) -> Any:
    original = require(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), staticmethod)
    return staticmethod(call) if is_static else call


def wrap(owner: Any, name: str, wrapper: Wrapper, permanent: bool = False) -> None:
    """Wrap a function of a module or class. Permanent patches are the ones that switch trainfeed on."""
    if not _is_applied(owner, name, wrapper):
        _patches.append(_set(owner, name, _wrapped(owner, name, wrapper), wrapper, permanent))


def wrap_everywhere(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Wrap a module's function, and the copies that its package has from-imported."""
    if _is_applied(owner, name, wrapper):
        return
    original, wrapped = require(owner, name), _wrapped(owner, name, wrapper)
    package = owner.__name__.partition(".")[0]
    for module_name, holder in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(holder, "__dict__", {}).get(name) is original:
            _patches.append(_set(holder, name, wrapped, wrapper))


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that exists, or any key of a registry."""
    if not isinstance(owner, MutableMapping):
        require(owner, name)
    if not _is_applied(owner, name, value):
        _patches.append(_set(owner, name, value, value))


def wrap_instance(instance: Any, name: str, wrapper: Wrapper) -> None:
    """Wrap a method of one object. It is not listed, so that the object can be freed."""
    setattr(instance, name, _wrapped(instance, name, wrapper))


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    if not isinstance(owner, MutableMapping):
        require(owner, name)
    patch = _set(owner, name, value, value)
    try:
        yield
    finally:
        patch.undo()


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    with replaced(owner, name, _wrapped(owner, name, wrapper)):
        yield


def when_imported(name: str, apply: Callable[[Any], None]) -> None:
    """Patch a module without importing it: some read the environment at import, and most are never used."""
    _cancel_waits.append(trainfeed_hook.when_imported(name, apply))


def applied() -> list[str]:
    return [f"{_label(patch.owner)}.{patch.name}" for patch in _patches]


def undo_all() -> None:
    while _cancel_waits:
        _cancel_waits.pop()()
    for patch in reversed([patch for patch in _patches if not patch.permanent]):
        patch.undo()
        _patches.remove(patch)

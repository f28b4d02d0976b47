"""Patches other libraries' code and objects. Every change goes through a `Patches`, which can undo it."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from trainfeed.runtime.import_watch import ImportWatch
from trainfeed.runtime.packages import label, require

Original = Callable[..., Any]
Wrapper = Callable[..., Any]  # called with the original, then the original's arguments
_ABSENT = object()
_SWITCH = "_trainfeed_switch"


class Patches:
    """A set of changes that can be undone together, leaving other changes in place. A `with` block undoes them."""

    def __init__(self) -> None:
        self.names: list[str] = []  # the attributes that are patched now
        self._undos: list[Callable[[], None]] = []

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Wrap a function of a module, of a class or of one object."""
        self.set(owner, name, _wrapping(owner, name, wrapper))

    def wrap_everywhere(self, owner: ModuleType, name: str, wrapper: Wrapper) -> None:
        """Wrap a module's function, and the copies that its package has imported by name."""
        original, wrapped = require(owner, name), _wrapping(owner, name, wrapper)
        package = owner.__name__.partition(".")[0]
        _rebind(package, name, original, wrapped)
        self.names.append(f"{owner.__name__}.{name}")
        # Undoing searches again, since modules that were imported in the meantime hold the wrapped function.
        self.on_undo(functools.partial(_rebind, package, name, wrapped, original))

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute that must exist."""
        require(owner, name)
        self.set(owner, name, value)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, whether or not it exists."""
        previous = type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.names.append(f"{label(owner)}.{name}")
        self.on_undo(functools.partial(_restore, _reference(owner), name, previous))

    def register(self, registry: MutableMapping[str, Any], key: str, value: object) -> None:
        """Set a key of a mapping, whether or not it exists."""
        if key in registry:
            self.on_undo(functools.partial(registry.__setitem__, key, registry[key]))
        else:
            self.on_undo(functools.partial(registry.__delitem__, key))
        registry[key] = value

    def when_imported(self, name: str, apply: Callable[[ModuleType], None]) -> None:
        """Patch a module once something else imports it. Some read the environment at import, and most go unused."""
        watch = ImportWatch(name, apply)
        self.on_undo(watch.cancel)
        watch.start()

    def on_undo(self, undo: Callable[[], None]) -> None:
        """Register a function for `undo` to call."""
        self._undos.append(undo)

    def undo(self) -> None:
        """Undo all changes, newest first."""
        while self._undos:
            self._undos.pop()()
        self.names.clear()


def wrapped(owner: object, name: str, wrapper: Wrapper) -> Patches:
    """Wrap one function until the end of a `with` block."""
    patches = Patches()
    patches.wrap(owner, name, wrapper)
    return patches


def replaced(owner: object, name: str, value: object) -> Patches:
    """Replace one attribute until the end of a `with` block."""
    patches = Patches()
    patches.replace(owner, name, value)
    return patches


def add_switch(owner: object, name: str, wrapper: Wrapper) -> None:
    """Wrap a function through which a run turns trainfeed on. This is done once and never undone."""
    if not getattr(require(owner, name), _SWITCH, False):
        switch = _wrapping(owner, name, wrapper)
        setattr(switch, _SWITCH, True)
        setattr(owner, name, switch)


def _wrapping(owner: object, name: str, wrapper: Wrapper) -> object:
    original = require(owner, name)

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), staticmethod)
    return staticmethod(call) if is_static else call


def _reference(owner: object) -> Callable[[], object]:
    """Return a weak reference if possible, so that an open session keeps no trainer or model in memory."""
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: owner


def _restore(reference: Callable[[], object], name: str, previous: object) -> None:
    owner = reference()
    if owner is None:
        return
    if previous is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)


def _rebind(package: str, name: str, old: object, new: object) -> None:
    for module_name, holder in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(holder, "__dict__", {}).get(name) is old:
            setattr(holder, name, new)

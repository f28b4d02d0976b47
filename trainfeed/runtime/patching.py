"""Patches other libraries' code and objects, now or when they are imported. A `Patches` can undo its changes."""

import functools
import importlib.util
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, TypeVar

from trainfeed.runtime.packages import label, require

Original = Callable[..., Any]
Wrapper = Callable[..., Any]  # called with the original, then the original's arguments
Step = Wrapper | Literal[False] | None  # a wrapper, or a false value where it does not apply to this run
T = TypeVar("T")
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

    def wrap(self, owner: object, name: str, *steps: Step) -> None:
        """Wrap a function of a module, of a class or of one object. A call enters the steps in the order given."""
        if any(steps):
            self.set(owner, name, _wrapping(owner, name, *steps))

    def wrap_everywhere(self, owner: ModuleType, name: str, *steps: Step) -> None:
        """Wrap a module's function, and the copies that its package has imported by name."""
        original, wrapped = require(owner, name), _wrapping(owner, name, *steps)
        package = owner.__name__.partition(".")[0]
        _rebind(package, name, original, wrapped)
        self.names.append(f"{owner.__name__}.{name}")
        # Undoing searches again, since modules that were imported in the meantime hold the wrapped function.
        self.on_undo(functools.partial(_rebind, package, name, wrapped, original))

    def wrap_on_import(self, module: str, path: str, *steps: Step, is_optional: bool = False) -> None:
        """Wrap a module's "function" or "Class.method" once it is imported. With `is_optional`, it may be missing."""
        *owners, name = path.split(".")

        def apply(imported: ModuleType) -> None:
            owner = functools.reduce(require, owners, imported)
            if hasattr(owner, name) or not is_optional:
                self.wrap(owner, name, *steps)

        self.when_imported(module, apply)

    def wrap_inside(self, module: ModuleType, library: str, name: str, step: Wrapper) -> None:
        """Wrap a function of `library` for one module, which must have run `import library`, and for no other code."""
        held = require(module, library)
        self.set(module, library, SimpleNamespace(**{**vars(held), name: _wrapping(held, name, step)}))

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
        self.on_undo(import_watch.add(name, apply))

    def on_undo(self, undo: Callable[[], None]) -> None:
        """Register a function for `undo` to call."""
        self._undos.append(undo)

    def undo(self) -> None:
        """Undo all changes, newest first."""
        while self._undos:
            self._undos.pop()()
        self.names.clear()


class ModuleHook:
    """Wraps a hook that stays on a torch module, so that a copy of the module runs without it.

    Spawned workers pickle the model with LLaMA-Factory's collator, and callbacks copy it to average its weights.
    """

    def __init__(self, function: Original | None = None) -> None:
        self._function = function

    def __call__(self, *args: object) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[type["ModuleHook"], tuple[()]]:
        return ModuleHook, ()


def wrapped(owner: object, name: str, *steps: Step) -> Patches:
    """Wrap one function until the end of a `with` block."""
    patches = Patches()
    patches.wrap(owner, name, *steps)
    return patches


def replaced(owner: object, name: str, value: object) -> Patches:
    """Replace one attribute until the end of a `with` block."""
    patches = Patches()
    patches.replace(owner, name, value)
    return patches


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Set a context variable until the end of a `with` block. This passes a value through another library's code."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def add_switch(owner: object, name: str, wrapper: Wrapper) -> None:
    """Wrap a function through which a run turns trainfeed on. This is done once and never undone."""
    if not getattr(require(owner, name), _SWITCH, False):
        switch = _wrapping(owner, name, wrapper)
        setattr(getattr(switch, "__func__", switch), _SWITCH, True)  # inside a static method
        setattr(owner, name, switch)


def _wrapping(owner: object, name: str, *steps: Step) -> object:
    def around(inner: Original, step: Wrapper) -> Original:
        @functools.wraps(inner)
        def call(*args: object, **kwargs: object) -> object:
            return step(inner, *args, **kwargs)

        return call

    call = functools.reduce(around, [step for step in reversed(steps) if step], require(owner, name))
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


class _ImportWatch:
    """An import finder that lets the usual finders find the watched modules, and calls back after their loader has run.

    One serves the whole process, because every import, even one that fails, asks each finder in turn.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, dict[object, Callable[[ModuleType], None]]] = {}  # by module, oldest first
        self._searching: set[str] = set()

    def add(self, name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
        """Call `callback` with the module, now or once it is imported. Return a function that cancels the wait."""
        key = object()
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, {})[key] = callback
            # A new list, because an import in another thread may be walking the old one.
            sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self)]
        return functools.partial(self._cancel, name, key)

    def _cancel(self, name: str, key: object) -> None:
        if self._waiting.get(name, {}).pop(key, None) and not any(self._waiting.values()):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def notify(self, name: str, module: ModuleType) -> None:
        """Call those that wait for this module, once each."""
        for key, callback in list(self._waiting[name].items()):
            self._cancel(name, key)
            callback(module)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self._waiting.get(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(name, spec, spec.loader)  # type: ignore[assignment]
        return spec


import_watch = _ImportWatch()


class _NotifyingLoader:
    """Wraps a module's loader, and tells `import_watch` after the module has run."""

    def __init__(self, name: str, spec: ModuleSpec, loader: Loader) -> None:
        self._name, self._spec, self._loader = name, spec, loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        import_watch.notify(self._name, module)

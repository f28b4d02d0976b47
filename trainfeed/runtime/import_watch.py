"""Calls a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatch:
    """An import finder that lets the usual finders find one module, and calls back after their loader has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.callback = callback
        self._is_searching = False

    def start(self) -> None:
        """Start watching, or call back at once if the module is already imported."""
        if self.name in sys.modules:
            self.callback(sys.modules[self.name])
        else:
            sys.meta_path = [self, *sys.meta_path]

    def cancel(self) -> None:
        """Stop watching."""
        # A new list, because an import in another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec, spec.loader, self)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Wraps a module's loader, and calls the watch's callback after the module has run."""

    def __init__(self, spec: ModuleSpec, loader: Loader, watch: ImportWatch) -> None:
        self._spec = spec
        self._loader = loader
        self._watch = watch

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._watch.cancel()
        self._watch.callback(module)

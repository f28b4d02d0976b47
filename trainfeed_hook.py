"""Imported by trainfeed_hook.pth in every Python of the environment, so it imports nothing that start-up has not."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Watcher:
    """A finder that finds nothing itself, and calls back once its module has run."""

    def __init__(self, name: str, callback: "Callable[[Any], None]") -> None:
        self.name = name
        self.callback = callback
        self._searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != self.name or self._searching:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def cancel(self) -> None:
        # A new list, because an import in another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, loader: "Any", watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.cancel()
        self._watcher.callback(module)


def when_imported(name: str, callback: "Callable[[Any], None]") -> "Callable[[], None]":
    """Call back with the module, now or once it is imported. Returns a function that cancels the wait."""
    watcher = _Watcher(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


def _add_key(parser: "Any") -> None:
    try:
        from llamafactory_ext.key import add_key

        add_key(parser)
    except Exception as error:  # LLaMA-Factory then rejects the key, so a run that asks for trainfeed still stops
        print(f"trainfeed cannot hook into LLaMA-Factory: {error!r}", file=sys.stderr)


def _refuse_v1(parser: "Any") -> None:
    from llamafactory_ext.key import refuse_v1

    refuse_v1(parser)


def start() -> None:
    if os.environ.get("TRAINFEED_NO_HOOK", "0").lower() in ("", "0", "false"):
        when_imported("llamafactory.hparams.parser", _add_key)
        if os.environ.get("USE_V1"):
            when_imported("llamafactory.v1.config.arg_parser", _refuse_v1)

"""Adds the `trainfeed` key to LLaMA-Factory's argument parser when that is imported, and follows TRAINFEED_ENABLE.

trainfeed_hook.pth imports this in every Python process of the environment, so it imports no new module itself.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _LazyImportWatch:
    """An import finder that does nothing until its module is imported. Only then does it load `import_watch`."""

    def __init__(self, name: str, callback: "Callable[[ModuleType], None]") -> None:
        self.name = name
        self._callback = callback

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != self.name:
            return None
        from trainfeed.runtime.patching import import_watch

        self.cancel()
        import_watch.add(name, self._callback)
        return import_watch.find_spec(name)

    def cancel(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def when_imported(name: str, callback: "Callable[[ModuleType], None]") -> "Callable[[], None]":
    """Call `callback` with the module, now or once it is imported. Return a function that cancels the wait."""
    watch = _LazyImportWatch(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watch)
    return watch.cancel


def _add_key(parser: "ModuleType") -> None:
    try:
        from llamafactory_ext.key import add_key

        add_key(parser)
    except Exception as error:  # LLaMA-Factory then rejects the key, so a run that asks for trainfeed still stops
        print(f"trainfeed cannot hook into LLaMA-Factory: {error!r}", file=sys.stderr)


def _refuse_v1(parser: "ModuleType") -> None:
    from llamafactory_ext.key import refuse_v1

    refuse_v1(parser)


def _enable(library: "ModuleType") -> None:
    from trainfeed.runtime.workers import is_enabled

    if is_enabled():
        from trainfeed.enabling import follow_the_variable

        follow_the_variable()


def _reach_ray(ray: "ModuleType") -> None:
    from trainfeed.runtime.workers import reach_ray

    reach_ray(ray)


def start() -> None:
    """Start waiting for the modules that we hook into, unless TRAINFEED_NO_HOOK is set."""
    if os.environ.get("TRAINFEED_NO_HOOK", "0").lower() in ("", "0", "false"):
        when_imported("llamafactory.hparams.parser", _add_key)
        if os.environ.get("USE_V1"):
            when_imported("llamafactory.v1.config.arg_parser", _refuse_v1)
        if os.environ.get("TRAINFEED_ENABLE"):
            # Whole packages: when one of their modules has just been imported, another may be only half imported.
            for package in ("transformers", "qwen_vl_utils", "qwen_omni_utils"):
                when_imported(package, _enable)
            when_imported("ray", _reach_ray)

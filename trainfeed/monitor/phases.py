"""The time spent before the first step, which the adapters record before any trainer exists."""

import time
from collections.abc import Callable
from typing import Any

_seconds: dict[str, float] = {}


def timed(name: str) -> Callable[..., Any]:
    """A wrapper, for `patching`, that adds each call's time to a phase."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            _seconds[name] = _seconds.get(name, 0.0) + time.perf_counter() - started

    return wrapper


def take() -> dict[str, float]:
    taken = dict(_seconds)
    _seconds.clear()
    return taken

"""A temporary folder through which a rank's workers say what they are doing, and post notes to it.

It is monitoring: every failure here is ignored.
"""

import atexit
import contextlib
import json
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

_VARIABLE = "_TRAINFEED_SCRATCH"
_state: dict[str, Any] = {}
_owner = 0
_read_up_to: dict[Path, int] = {}


def create() -> None:
    """Make this process's own folder. Workers inherit it through the environment."""
    global _owner
    if _owner != os.getpid():
        with contextlib.suppress(OSError):
            os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="trainfeed-")
            _owner = os.getpid()
            atexit.register(_remove, os.environ[_VARIABLE], _owner)


def is_worker() -> bool:
    return _owner != os.getpid()


def _remove(folder: str, owner: int) -> None:
    if owner == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


def _files(suffix: str) -> list[Path]:
    return sorted(Path(os.environ[_VARIABLE]).glob(f"*.{suffix}")) if _VARIABLE in os.environ else []


def begin(**state: Any) -> None:
    """Replace what this process is said to be doing. With no arguments, it is idle."""
    _state.clear()
    doing(since=time.time(), **state)


def doing(**details: Any) -> None:
    if _VARIABLE not in os.environ:
        return
    _state.update(details)
    text = json.dumps({**_state, "pid": os.getpid()}).encode().ljust(1024)
    with contextlib.suppress(OSError):
        # Overwritten in place, with padding: truncating a file costs far more.
        file = os.open(f"{os.environ[_VARIABLE]}/{os.getpid()}.doing", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(file, text + b"\n")
        finally:
            os.close(file)


def activities() -> list[dict[str, Any]]:
    """What each process last said, the dead included."""
    found = []
    for path in _files("doing"):
        with contextlib.suppress(OSError, ValueError):
            found.append(json.loads(path.read_bytes().partition(b"\n")[0]))
    return found


def clear_activities() -> None:
    for path in _files("doing"):
        path.unlink(missing_ok=True)


def post(message: dict[str, Any]) -> None:
    if _VARIABLE in os.environ:
        path = f"{os.environ[_VARIABLE]}/{os.getpid()}-{threading.get_ident()}.mail"
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(json.dumps(message) + "\n")


def collect() -> list[dict[str, Any]]:
    """The messages posted since the last call."""
    messages: list[dict[str, Any]] = []
    for path in _files("mail"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            file.seek(_read_up_to.get(path, 0))
            lines = [line for line in file if line.endswith(b"\n")]
            _read_up_to[path] = _read_up_to.get(path, 0) + sum(map(len, lines))
            messages += map(json.loads, lines)
    return messages

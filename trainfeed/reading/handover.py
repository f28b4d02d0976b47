"""Has one of a rank's workers do a read that several want at the same moment, and hand the others its result.

The first locks a file named after the read. Another that finds it locked writes a byte there, to ask, and waits. So a
read that nobody else wants writes nothing, and the file is gone once its last reader closes it.
"""

import contextlib
import fcntl
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

T = TypeVar("T")

_ASKED = b"?"
_POLL_S = 0.005


def once(path: Path, read: Callable[[], T], patience_s: float) -> T:
    """What `read` gives, here or in another worker. If that one fails, dies or is too slow, this one reads too.

    Args:
        path: Names the read. Its folder must be private to the run, since it holds pickles.
        read: Does the read.
        patience_s: How long to wait for another.
    """
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(exist_ok=True)
            file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0))
            is_first = _lock(file, fcntl.LOCK_EX) and not _is_answered(file)
            if not is_first and _await_answer(file, patience_s):
                with _answer(file, "rb") as answer:
                    handed: T = pickle.load(answer)
                return handed
        except (OSError, EOFError, pickle.UnpicklingError):  # such as a full disk, which costs only the sharing
            is_first = False
        if not is_first:
            return read()
        stack.callback(_remove, path)
        result = read()
        with contextlib.suppress(OSError):
            if os.fstat(file.fileno()).st_size:
                with _answer(file, "wb") as answer:
                    pickle.dump(result, answer, protocol=5)
        return result


def _answer(file: BinaryIO, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Buffered, since a bare read or write may stop short."""
    file.seek(len(_ASKED))
    return open(file.fileno(), mode, closefd=False)


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_answered(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_size > len(_ASKED)


def _await_answer(file: BinaryIO, patience_s: float) -> bool:
    os.pwrite(file.fileno(), _ASKED, 0)
    deadline = time.monotonic() + patience_s
    while not _lock(file, fcntl.LOCK_SH):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return _is_answered(file)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

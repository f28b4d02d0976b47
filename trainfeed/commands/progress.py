"""Tells the user, on standard error, what a slow command is doing."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainfeed.runtime import console

_LEAST_GAP_S, _MOST_GAP_S = 5.0, 60.0

# A worker that is forked in the middle of a line would inherit the lock of standard error, and wait for it forever.
_printing = threading.Lock()
os.register_at_fork(before=_printing.acquire, after_in_parent=_printing.release, after_in_child=_printing.release)


@contextmanager
def repeating(describe: Callable[[], str]) -> Iterator[None]:
    """Print `describe()` and the time so far during the block: every 5 s at first, and later once a minute."""
    started, ended = time.monotonic(), threading.Event()

    def repeat() -> None:
        while not ended.wait(min(max((time.monotonic() - started) / 4, _LEAST_GAP_S), _MOST_GAP_S)):
            with _printing:
                console.say(f"  {describe()} ({console.seconds(time.monotonic() - started)} so far)")

    thread = threading.Thread(target=repeat, name="trainfeed-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def doing(task: str) -> Iterator[None]:
    """Print the task now, and repeat it while the block runs. `task` starts with a verb, such as "Loading"."""
    console.say(task)
    with repeating(lambda: f"still {task[0].lower()}{task[1:]}"):
        yield

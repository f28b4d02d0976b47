"""SIGTERM and SIGUSR1 under `save_on_signal`: a rank takes note of them, and its workers outlive them."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from trainfeed.errors import SettingsError
from trainfeed.runtime.patching import Original, Patches

_NAMES = ("SIGTERM", "SIGUSR1")
_ORPHAN_CHECK_S = 1.0


def _signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in _NAMES]  # late, since Windows has no SIGUSR1


@contextmanager
def _held() -> Iterator[None]:
    """A child that starts in here has the signals blocked from its first instruction."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class SignalListener:
    """As a context manager, it takes over the handlers of this process."""

    def __init__(self) -> None:
        self.received = 0  # the first signal's number
        self._patches = Patches()

    def __enter__(self) -> "SignalListener":
        if threading.current_thread() is not threading.main_thread():
            raise SettingsError(
                "save_on_signal cannot apply, because training runs outside the main thread, as it does under Ray. "
                "Remove the setting."
            )
        for number in _signals():
            previous = signal.signal(number, self._note)
            signal.siginterrupt(number, False)  # not every C library retries an interrupted call
            self._patches.on_undo(functools.partial(_restore, number, previous))
        self._patches.wrap(os, "fork", self._fork)
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number

    def _fork(self, original: Original, /) -> int:
        """A pool ends its workers with SIGTERM, and would wait for ever for one that had our handler."""
        with _held():
            pid: int = original()
            if pid == 0:
                self._patches.undo()
        return pid


def _restore(number: int, handler: Callable[..., object] | int | None) -> None:
    signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None stands for one set from C


def shield_workers(patches: Patches) -> None:
    """Daemon processes that start from now on obey these signals only from their parent.

    That covers the loader's workers and ms-swift's packing workers. Those of a dataset map come from another library.
    """
    if not hasattr(signal, "sigtimedwait"):
        raise SettingsError("save_on_signal cannot apply, because it needs Linux. Remove the setting.")

    def start(original: Original, process: BaseProcess, /) -> None:
        if not process.daemon:
            original(process)
            return
        vars(process)["run"] = functools.partial(_run_shielded, process, os.getpid())
        try:
            with _held():
                original(process)
        finally:
            del vars(process)["run"]  # the child has its copy, and here it would be a reference cycle

    patches.wrap(BaseProcess, "start", start)


def _run_shielded(process: BaseProcess, owner: int) -> None:
    # Blocked rather than handled, because torch's workers install a handler of their own.
    signal.pthread_sigmask(signal.SIG_BLOCK, _signals())
    threading.Thread(target=_obey_only, args=(owner,), name="trainfeed-signals", daemon=True).start()
    type(process).run(process)


def _obey_only(owner: int) -> None:
    """Exit with 0 as torch's workers do, or their loader would report a death."""
    parent = os.getppid()  # the owner, or its fork server
    while os.getppid() == parent:
        sent = signal.sigtimedwait(_signals(), _ORPHAN_CHECK_S)
        if sent and sent.si_pid == owner and sent.si_signo == signal.SIGTERM:
            break
    os._exit(0)

"""Handles SIGTERM and SIGUSR1 for `save_on_signal`: a rank records the signal, and its workers keep running."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from trainfeed.errors import SettingsError
from trainfeed.runtime.patching import Original, Patches

_NAMES = ("SIGTERM", "SIGUSR1")
_ORPHAN_CHECK_S = 1.0


def _signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in _NAMES]  # late, since Windows has no SIGUSR1


class SignalListener:
    """A context manager that replaces this process's signal handlers, and records the first signal."""

    def __init__(self) -> None:
        self.received = 0  # the first signal's number
        self._patches, self._masks = Patches(), threading.local()

    def __enter__(self) -> "SignalListener":
        if threading.current_thread() is not threading.main_thread():
            raise SettingsError(
                "save_on_signal cannot apply, because training runs outside the main thread, as it does under Ray. "
                "Remove the setting."
            )
        for number in _signals():
            previous = signal.signal(number, self._record)
            signal.siginterrupt(number, False)  # not every C library retries an interrupted call
            self._patches.on_undo(functools.partial(_restore, number, previous))
        # These cannot be removed. After `__exit__`, they only hold the signals back during each fork.
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._leave_in_child)
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()

    def _record(self, number: int, _: object) -> None:
        self.received = self.received or number

    def _block(self) -> None:
        self._masks.before_fork = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.before_fork)

    def _leave_in_child(self) -> None:
        """Restore the old handlers. A pool ends its workers with SIGTERM, and would hang with ours."""
        self._patches.undo()
        self._unblock()


def _restore(number: int, handler: Callable[..., object] | int | None) -> None:
    signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None stands for one set from C


def shield_workers(patches: Patches) -> None:
    """Make daemon processes that start from now on ignore these signals, except a SIGTERM from their parent.

    That covers the loader's workers and ms-swift's packing workers. Those of a dataset map come from another library.
    """
    if not hasattr(signal, "sigtimedwait"):
        raise SettingsError("save_on_signal cannot apply, because it needs Linux. Remove the setting.")

    def start(original: Original, process: BaseProcess, /) -> None:
        if not process.daemon:
            original(process)
            return
        vars(process)["run"] = functools.partial(_run_shielded, process, os.getpid())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())  # the child inherits it from its first instruction
        try:
            original(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            del vars(process)["run"]  # the child has its copy, and here it would be a reference cycle

    # multiprocessing has no hook at the start of a spawned process.
    patches.wrap(BaseProcess, "start", start)


def _run_shielded(process: BaseProcess, owner: int) -> None:
    # Blocked rather than handled, because torch's workers install a handler of their own.
    signal.pthread_sigmask(signal.SIG_BLOCK, _signals())
    threading.Thread(target=_exit_with_owner, args=(owner,), name="trainfeed-signals", daemon=True).start()
    type(process).run(process)


def _exit_with_owner(owner: int) -> None:
    """Wait for the owner's SIGTERM or death. Exit with 0 as torch's workers do, or the loader reports a crash."""
    parent = os.getppid()  # the owner, or its fork server
    while os.getppid() == parent:
        sent = signal.sigtimedwait(_signals(), _ORPHAN_CHECK_S)
        if sent and sent.si_pid == owner and sent.si_signo == signal.SIGTERM:
            break
    os._exit(0)

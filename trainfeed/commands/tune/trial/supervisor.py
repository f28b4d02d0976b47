"""Runs a trial's command, and makes sure that none of its processes outlives the trial or `tune`.

`tune` holds the other end of the supervisor's standard input, so the supervisor notices even if `tune` is killed.
Ranks start sessions of their own and loader workers lose their parents, so a process group would not hold them all.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_POLL_S = 0.05
_GRACE_S = 1.0  # for a launcher such as srun, which must tell other machines
_CANNOT_START = 127


@contextlib.contextmanager
def supervised(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run the command under a supervisor, which exits with its status as a shell would. The block leaves no process."""
    with open(log, "wb") as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", __name__, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for `tune` alone
        )
    try:
        yield supervisor
    finally:
        supervisor.communicate()  # closes its input, and waits


def _end_all(launcher: "subprocess.Popen[bytes]") -> None:
    launcher.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(_GRACE_S)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), _POLL_S)


def _prefer_as_victim() -> None:
    """Ask the kernel to kill the trial, and not `tune` or another job, if the machine runs out of memory."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def main(command: list[str]) -> int:
    """Run the command until it ends, a signal comes or standard input closes. Then kill all its descendants."""
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    # Killed processes cannot clear up their own temporary files.
    with tempfile.TemporaryDirectory(prefix="trial-", ignore_cleanup_errors=True) as folder:
        environment = {**os.environ, "TMPDIR": folder}
        try:
            launcher = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, preexec_fn=_prefer_as_victim
            )
        except OSError as error:
            print(f"Error: cannot start {command[0]!r}: {error.strerror}.")
            return _CANNOT_START
        while launcher.poll() is None and not received:
            if select.select([sys.stdin], [], [], _POLL_S)[0]:
                break
        status = launcher.poll() or 0
        _end_all(launcher)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

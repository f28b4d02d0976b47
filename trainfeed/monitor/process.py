"""Identifies the process that writes a run's files, so that a reader can tell a running run from a killed one."""

import os
import socket
import time
from typing import TypedDict

import psutil

_NAMESPACE = "/proc/self/ns/pid"
_CLOCK_SLACK_S = 60


class Process(TypedDict):
    """The identity of a process, as run.json stores it."""

    place: str  # where `pid` means this process
    pid: int
    seen: float  # a time at which it ran


def _place() -> str:
    """Return the host name and the pid namespace. A container can share its host's name, but not its pids."""
    namespace = os.readlink(_NAMESPACE) if os.path.islink(_NAMESPACE) else ""
    return f"{socket.gethostname()} {namespace}".strip()


def own() -> Process:
    """Return the identity of this process."""
    return Process(place=_place(), pid=os.getpid(), seen=round(time.time(), 1))


def is_alive(process: Process) -> bool | None:
    """Return whether the process still runs, or None if that cannot be seen from here."""
    if process["place"] != _place():
        return None
    try:
        found = psutil.Process(process["pid"])
        is_the_same = found.create_time() <= process["seen"] + _CLOCK_SLACK_S  # ids are used again
        return is_the_same and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None

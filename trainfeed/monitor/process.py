"""Which process writes a run's files, so that a reader can tell a running run from a killed one."""

import os
import socket
import time
from typing import TypedDict

import psutil

_NAMESPACE = "/proc/self/ns/pid"
_CLOCK_SLACK_S = 60


class Process(TypedDict):
    place: str  # where `pid` means this process
    pid: int
    seen: float  # a time at which it ran


def _place() -> str:
    """Containers can have their host's name, and process ids of their own."""
    namespace = os.readlink(_NAMESPACE) if os.path.islink(_NAMESPACE) else ""
    return f"{socket.gethostname()} {namespace}".strip()


def own() -> Process:
    return Process(place=_place(), pid=os.getpid(), seen=round(time.time(), 1))


def is_alive(process: Process) -> bool | None:
    """None if that cannot be seen from here."""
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

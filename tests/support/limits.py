"""Gives one process and its children a small /dev/shm and few open files. The machine's own stay as they are."""

import ctypes
import functools
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000


def _call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def shrink_shared_memory(megabytes):
    """Mount a new /dev/shm in a mount namespace of this process's own. Each step raises if it fails."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
    if user:
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)  # so that no mount spreads back
    _call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), f"size={megabytes}m".encode())


def limit_open_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


@functools.cache
def _refusal():
    program = "from support.limits import shrink_shared_memory; shrink_shared_memory(1)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    return done.stderr.splitlines()[-1] if done.returncode else None


def need_namespaces():
    if refusal := _refusal():
        pytest.skip(f"A small /dev/shm needs a private mount namespace, which is not permitted here: {refusal}")

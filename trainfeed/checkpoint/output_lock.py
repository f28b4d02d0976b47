"""Keeps a second run out of the output_dir of a run that is still training."""

import errno
import os
import socket
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Patches

FILE = "run.lock"


def hold(patches: Patches, output_dir: str, world: World) -> None:
    """Lock the folder until `patches` is undone, or the process ends. This is a collective.

    Raises:
        TrainfeedError: Another process holds the lock.
    """

    def lock() -> None:
        if World.of_launcher().is_rank0 and (file := _lock(Path(output_dir, json_files.FOLDER, FILE))):
            patches.on_undo(file.close)

    world.broadcast_from_rank0(lock)


def _lock(path: Path) -> BinaryIO | None:
    """Return the locked file, or None where the storage has no locks.

    Unlike `flock`, this lock is not inherited by loader workers, which outlive a killed run for some seconds.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    except OSError:  # the framework reports an output_dir that it cannot write to
        return None
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        file.truncate()
        started = datetime.now().astimezone().isoformat(" ", "seconds")
        file.write(f"process {os.getpid()} on {socket.gethostname()}, since {started}".encode())
    except OSError as error:
        with file:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return None
            owner = file.read().decode(errors="replace")
        raise TrainfeedError(
            f"Another run is training in {str(path.parents[1])!r} ({owner}). Two runs would overwrite each other's "
            "logs and checkpoints. Stop that run, or set another output_dir."
        ) from None
    return file

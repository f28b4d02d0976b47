"""Lets a rank's workers record what they are doing, in a temporary folder.

The records are used only for messages about a stalled or killed worker, so every failure here is ignored.
"""

import contextlib
import json
import os
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_FILE_BYTES = 1024


@dataclass
class Activity:
    """What one process last recorded. With no field set, the process is idle."""

    pid: int = 0
    since: float = 0.0
    samples: list[int] = field(default_factory=list)  # the batch being built, or the one sample being fetched
    evaluating: bool = False
    video: str | None = None
    # In a dataset map: the ids of the batch's first and last row, and of the current row.
    first_row: int | None = None
    last_row: int | None = None
    row: int | None = None
    row_count: int = 0
    memory: int = 0  # bytes


class Heartbeat:
    """Writes this process's activity to a file, and reads those of the others. With no folder, it writes nothing."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self._activity = Activity()

    @classmethod
    def create(cls) -> "Heartbeat":
        """Return a heartbeat with a new temporary folder, or with none if it cannot be made."""
        try:
            return cls(tempfile.mkdtemp(prefix="trainfeed-"))
        except OSError:
            return cls()

    def remove(self) -> None:
        """Delete the folder."""
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def begin(self, activity: Activity | None = None) -> None:
        """Record that this process starts a new activity, or is idle."""
        self._activity = activity or Activity()
        self._activity.since = time.time()
        self._write()

    def at_samples(self, samples: list[int]) -> None:
        """Record which samples this process is working on."""
        self._activity.samples, self._activity.video = samples, None
        self._write()

    def at_video(self, name: str | None) -> None:
        """Record which video this process is reading."""
        self._activity.video = name
        self._write()

    def _write(self) -> None:
        if not self.folder:
            return
        self._activity.pid = os.getpid()
        text = json.dumps(vars(self._activity)).encode().ljust(_FILE_BYTES)
        with contextlib.suppress(OSError):
            # Overwritten in place, with padding: truncating a file costs far more.
            file = os.open(f"{self.folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, text + b"\n")
            finally:
                os.close(file)

    def activities(self) -> list[Activity]:
        """Return the last activity of each process, including processes that have died."""
        found = []
        for path in self._files():
            with contextlib.suppress(OSError, ValueError):
                found.append(Activity(**json.loads(path.read_bytes().partition(b"\n")[0])))
        return found

    def forget_the_dead(self) -> None:
        """Delete the records of processes that have ended. Each epoch and each map starts new workers."""
        for path in self._files():
            with contextlib.suppress(OSError, ValueError):
                if not psutil.pid_exists(int(path.name)):
                    path.unlink()

    def _files(self) -> list[Path]:
        try:
            return sorted(Path(self.folder).iterdir()) if self.folder else []
        except OSError:
            return []

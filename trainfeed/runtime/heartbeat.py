"""A temporary folder through which a rank's workers say what they are busy with.

It serves only the messages about a stalled or killed worker, so every failure here is ignored.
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
    """What one process last said. With nothing set, it is idle."""

    pid: int = 0
    since: float = 0.0
    samples: list[int] = field(default_factory=list)  # of the batch being built, or the one of them being fetched
    evaluating: bool = False
    video: str | None = None
    # In a dataset map: the ids of the batch's first and last row, and of the row at hand.
    first_row: int | None = None
    last_row: int | None = None
    row: int | None = None
    row_count: int = 0
    memory: int = 0  # bytes


class Heartbeat:
    def __init__(self, folder: str | None = None) -> None:
        """With no folder, nothing is said."""
        self.folder = folder
        self._activity = Activity()

    @classmethod
    def create(cls) -> "Heartbeat":
        try:
            return cls(tempfile.mkdtemp(prefix="trainfeed-"))
        except OSError:
            return cls()

    def remove(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def begin(self, activity: Activity | None = None) -> None:
        """Replace what this process is said to be doing."""
        self._activity = activity or Activity()
        self._activity.since = time.time()
        self._write()

    def at_samples(self, samples: list[int]) -> None:
        self._activity.samples, self._activity.video = samples, None
        self._write()

    def at_video(self, name: str | None) -> None:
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
        """What each process last said, the dead included."""
        found = []
        for path in self._files():
            with contextlib.suppress(OSError, ValueError):
                found.append(Activity(**json.loads(path.read_bytes().partition(b"\n")[0])))
        return found

    def forget_the_dead(self) -> None:
        """Each epoch and each map starts new workers."""
        for path in self._files():
            with contextlib.suppress(OSError, ValueError):
                if not psutil.pid_exists(int(path.name)):
                    path.unlink()

    def _files(self) -> list[Path]:
        try:
            return sorted(Path(self.folder).iterdir()) if self.folder else []
        except OSError:
            return []

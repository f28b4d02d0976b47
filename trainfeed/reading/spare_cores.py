"""Lends a rank's idle cores to whichever of its workers has a long read.

Each busy decoder thread is an empty file in a folder that the workers share. A failure there costs only speed.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil


class SpareCores:
    def __init__(self, folder: Path, cores: int) -> None:
        """`cores` is how many all the rank's workers together may decode on."""
        self._folder, self._cores = folder, cores

    def balance(self) -> int:
        """How many cores are idle. Below 0, so many are wanted back."""
        try:
            owners = [int(name.partition("-")[0]) for name in os.listdir(self._folder)]
        except OSError:
            return 0
        return self._cores - sum(map(psutil.pid_exists, owners))  # a killed worker leaves its files

    @contextlib.contextmanager
    def using(self, threads: int) -> Iterator[None]:
        marks = [self._folder / f"{os.getpid()}-{uuid.uuid4().hex}" for _ in range(threads)]
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            for mark in marks:
                mark.touch()
        try:
            yield
        finally:
            for mark in marks:
                with contextlib.suppress(OSError):
                    mark.unlink()

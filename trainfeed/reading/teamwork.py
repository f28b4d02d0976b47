"""What a rank's loader workers do for each other, through its scratch folder: share reads, and lend cores."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trainfeed.reading import handover
from trainfeed.reading.spare_cores import SpareCores
from trainfeed.runtime import machine
from trainfeed.runtime.session import Session

T = TypeVar("T")


class Teamwork:
    def __init__(self, session: Session) -> None:
        self._session = session

    def _folder(self, name: str) -> Path | None:
        """None for a process that reads alone."""
        scratch = self._session.heartbeat.folder
        return Path(scratch, name) if scratch and machine.loader_workers() > 1 else None

    def once(self, key: str, read: Callable[[], T], seconds_left: float | None) -> T:
        """What `read` gives, or what another worker's gives that is reading `key` now."""
        folder = self._folder("reads")
        if folder is None:
            return read()
        # All the time that is left: the other began first, so a read begun here half way would end later, or too late.
        return handover.once(folder / key, read, math.inf if seconds_left is None else seconds_left)

    def cores(self) -> SpareCores | None:
        folder = self._folder("cores")
        if folder is None:
            return None
        cores = machine.cores_per_rank(self._session.world.local_size)
        shares = machine.loader_workers() * self._session.decoder_threads()
        # One core is left to the training loop, unless the workers' own shares take it.
        return SpareCores(folder, min(max(cores - 1, shares), cores))

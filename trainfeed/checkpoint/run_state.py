"""Writes and reads trainfeed_plan.json, the file in a checkpoint that lets a resume continue with the right rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record

FILE = "trainfeed_plan.json"


class Stateful(Protocol):
    """An object with state to save. Each has fields of its own in the one record."""

    def state_dict(self) -> Record: ...
    def load_state_dict(self, state: Record) -> None: ...


class RunState:
    """Saves and loads the state of all its `parts` as one file."""

    def __init__(self, world: World, parts: list[Stateful]) -> None:
        self.parts = parts
        self._world = world

    def save(self, checkpoint: Path, step: int, epoch: float | None) -> None:
        """Write the file on rank 0, and on each other node that has the folder. This is a collective."""
        record: Record = {"step": step, "epoch": epoch}
        for part in self.parts:
            record.update(part.state_dict())
        writes = self._world.is_rank0 or (self._world.local_rank == 0 and checkpoint.is_dir())
        self._world.run_and_share_errors(lambda: json_files.write(checkpoint / FILE, record) if writes else None)

    def load(self, checkpoint: Path) -> bool:
        """Load the file, or return False for a checkpoint that was made without trainfeed. This is a collective."""
        stored = self._world.broadcast_from_rank0(lambda: json_files.read(checkpoint / FILE))
        if stored is not None:
            with _named_if_damaged(checkpoint / FILE):
                for part in self.parts:
                    part.load_state_dict(stored)
        return stored is not None


@contextmanager
def _named_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainfeedError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TrainfeedError(f"{str(path)!r} is damaged ({error!r}). Restore it or delete it.") from error

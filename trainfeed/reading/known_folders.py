"""Tells storage that has gone away from a file that is simply not there. Both answer "No such file or directory"."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_SLOTS = 1 << 16
_MARK_BYTES = 8


class KnownFolders:
    """The folders in which this run has found a file, and those above them.

    Loader workers last one epoch, so what they learn goes into a file that the rank's other processes see. It is a
    table of hashes of fixed size, in which a newcomer may displace another. The folders near the top, which are the
    ones that tell of an outage, are written again with each newcomer.
    """

    def __init__(self, scratch_folder: Callable[[], str | None]) -> None:
        self._scratch_folder = scratch_folder
        self._marks: dict[int, bytes] = {}  # by slot; all that there is if the scratch folder cannot be written

    def found(self, path: str) -> None:
        """Note that the file at `path` was read. The storage is asked only about a new folder."""
        file = Path(path).absolute()
        if self._knows(file.parent) or not os.path.exists(file):
            return
        for folder in {*file.parents, *Path(os.path.realpath(file)).parents}:
            self._add(folder)

    def gone(self, path: str) -> str | None:
        """The folder on the way to a missing file that has vanished or been emptied since the run read from it."""
        file = Path(path).absolute()
        for folder in (*file.parents, *Path(os.path.realpath(file)).parents):
            if self._knows(folder) and not _holds_anything(folder):
                return str(folder)
        return None

    def _knows(self, folder: Path) -> bool:
        slot, mark = _slot_and_mark(folder)
        if self._marks.get(slot) == mark:
            return True
        table = self._table()
        if table is None:
            return False
        with contextlib.suppress(OSError), open(table, "rb", buffering=0) as file:
            return os.pread(file.fileno(), _MARK_BYTES, slot * _MARK_BYTES) == mark
        return False

    def _add(self, folder: Path) -> None:
        slot, mark = _slot_and_mark(folder)
        self._marks[slot] = mark
        table = self._table()
        if table is None:
            return
        with contextlib.suppress(OSError):
            table.parent.mkdir(exist_ok=True)
            with open(os.open(table, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                os.pwrite(file.fileno(), mark, slot * _MARK_BYTES)

    def _table(self) -> Path | None:
        scratch = self._scratch_folder()
        return None if scratch is None else Path(scratch, "reading", "folders")


def _slot_and_mark(folder: Path) -> tuple[int, bytes]:
    mark = hashlib.blake2b(os.fsencode(folder), digest_size=_MARK_BYTES).digest()
    return int.from_bytes(mark, "little") % _SLOTS, mark


def _holds_anything(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is not None
    except PermissionError:  # one may be allowed through a folder without being allowed to list it
        return True
    except OSError:
        return False

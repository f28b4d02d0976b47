"""Waits out faults that pass, for any file or URL that a run reads.

Tells whether a file that was found bad is still the same file.

Tells storage that has gone away from a file that is simply not there. Both answer "No such file or directory".
"""

import contextlib
import errno
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trainfeed.errors import VideoError
from trainfeed.runtime import console
from trainfeed.video.sources import places
from trainfeed.video.sources.read_errors import LONGEST_WAIT_S, asked_wait, fault_of
from trainfeed.video.sources.source import Identity
from trainfeed.video.sources.stored import Stored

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


class BadFileError(VideoError):
    """The file itself is at fault, so it will fail again for as long as it matches `stamp`."""

    stamp: str

    @classmethod
    def of(cls, error: VideoError, identity: Identity) -> "BadFileError":
        """`identity` must be from before the read: a download may have ended since."""
        stamped = cls(str(error), error.source)
        stamped.stamp = json.dumps(identity)
        return stamped


def is_unchanged(stamp: str) -> bool:
    path, *then = json.loads(stamp)
    try:
        status = os.stat(path)
    except OSError:
        return False
    return bool(then == [status.st_size, status.st_mtime_ns, status.st_ctime_ns])


T = TypeVar("T")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_QUIET_S = 60  # between one process's messages about brief waits, so that a flaky server does not flood the log
_BRIEF_S = 1.5
_MAX_PATH = 4096
_WAS_MISSING = "it was missing a moment ago"


class Retries:
    """One session's patience. `timeout` is the seconds that all tries of one read may take together."""

    def __init__(self, timeout: float, folders: KnownFolders) -> None:
        self._timeout = timeout
        self._folders = folders
        self._told_at = -math.inf
        self._told_by = 0  # a forked worker has said nothing yet

    def run(
        self,
        name: str,
        work: Callable[[], T],
        *,
        place: Callable[[], str | bytes | Stored] | None = None,
        deadline: float | None = None,
        extend: Callable[[float], None] = lambda seconds: None,
    ) -> T:
        """Call `work` until it returns, backing off while its fault is one that passes. It is never interrupted.

        Args:
            name: The path or URL that `work` reads, as messages should give it.
            work: Reads it from the start. `video.sources.read_errors.fault_of` judges what it raises.
            place: Gives the path at which `work` sought the file, where that is not `name`.
            deadline: When to give up, by `time.monotonic`. By default, `timeout` from now.
            extend: Is told by how many seconds the deadline moves, since a wait that a server asks for does not count.

        Raises:
            Exception: At once, what `work` raised, if the file is at fault or is absent from healthy storage. Once the
                time is up, one whose fault is "passing": a VideoError if `work` raised one, or else a TimeoutError.
        """
        started = time.monotonic()
        deadline = started + self._timeout if deadline is None else deadline
        pause, cause, told = _FIRST_PAUSE_S, None, False
        granted = 0.0  # seconds, of the waits that a server asked for
        while True:
            try:
                result = work()
                break
            except Exception as error:
                latest = self._passing_cause(error, _local_path(place() if place else name), cause)
                if latest is None:
                    raise
                if asked := min(asked_wait(error), LONGEST_WAIT_S - granted):
                    deadline, granted = deadline + asked, granted + asked
                    extend(asked)
                left = deadline - time.monotonic()
                if left <= 0 and cause is None and fault_of(error) == "passing":
                    raise  # one try took all the time, and its error says so
                if left > 0 or cause is None:  # or else this try only ran into the deadline
                    cause = latest
                if left < _FIRST_PAUSE_S:
                    raise self._given_up(error, name, cause) from error
            if not told and self._is_worth_telling(time.monotonic() - started + asked):
                console.say(f"Waiting up to {console.seconds(left)} for {name!r}: {cause}", every_rank=True)
                told, self._told_by, self._told_at = True, os.getpid(), time.monotonic()
            time.sleep(max(asked, min(pause, left / 2)))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

        if told:
            console.say(f"{name!r} is back after {console.seconds(time.monotonic() - started)}.", every_rank=True)
        if path := _local_path(place() if place else name):
            self._folders.found(path)
        return result

    def _passing_cause(self, error: Exception, path: str | None, last_cause: str | None) -> str | None:
        """What stands in the way, or None if waiting cannot help."""
        fault = fault_of(error)
        if fault == "passing":
            return _cause(error)
        if fault == "absent" and path is not None:
            if folder := self._folders.gone(path):
                return f"the folder {folder!r}, which this run has read from, is gone or empty"
            # The storage may have come back between the read and that look at it.
            if last_cause != _WAS_MISSING and os.path.exists(path):
                return _WAS_MISSING
        return None

    def _is_worth_telling(self, waited_s: float) -> bool:
        return waited_s >= _BRIEF_S or self._told_by != os.getpid() or time.monotonic() - self._told_at >= _QUIET_S

    def _given_up(self, error: Exception, name: str, cause: str) -> Exception:
        text = f"{cause} (tried again and again within video_timeout, {self._timeout:g} s)"
        if isinstance(error, VideoError):
            return VideoError(f"Cannot read video {name!r}: {text}", error.source, fault="passing")
        return TimeoutError(errno.ETIMEDOUT, text, name)


def _local_path(place: str | bytes | Stored) -> str | None:
    if isinstance(place, Stored):
        return place.holder
    if isinstance(place, bytes) or len(place) > _MAX_PATH or "\0" in place:
        return None
    path = place.removeprefix("file://")
    return None if "://" in path or path.startswith("data:") else path


def _cause(error: Exception) -> str:
    """Without the file's name, which the message around it gives."""
    if isinstance(error, VideoError):
        return str(error).removeprefix(f"Cannot read video {error.source!r}: ")
    return places.scrubbed(getattr(error, "strerror", None) or str(error) or type(error).__name__)

"""Retries transient errors, for any file or URL that a run reads.

`Retries` does the waiting. `KnownFolders` tells a storage outage from a missing file, since both give "No such file or
directory". `BadFileError` and `is_unchanged` tell whether a file that was found bad has been replaced since.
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
from trainfeed.video.sources.read_errors import LONGEST_WAIT_S, asked_wait, cause_of, fault_of
from trainfeed.video.sources.source import Identity
from trainfeed.video.sources.stored import Stored, stamp_of

T = TypeVar("T")

_SLOTS = 1 << 16
_HASH_BYTES = 8
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_QUIET_S = 60  # between one process's messages about brief waits, so that a flaky server does not flood the log
_BRIEF_S = 1.5
_WAS_MISSING = "it was missing a moment ago"


class KnownFolders:
    """Remembers the folders in which this run has found a file, and their parents.

    Loader workers last one epoch, so they store this in a file that the rank's other processes see. The file is a hash
    table of fixed size, in which a new entry may replace another. The top folders, which are the ones that show an
    outage, are written again with each new entry.
    """

    def __init__(self, scratch_folder: Callable[[], str | None]) -> None:
        self._scratch_folder = scratch_folder
        self._hashes: dict[int, bytes] = {}  # by slot; the only copy if the scratch folder cannot be written

    def found(self, path: str) -> None:
        """Record that the file at `path` was read. The storage is accessed only for a new folder."""
        file = Path(path).absolute()
        if self._knows(file.parent) or not os.path.exists(file):
            return
        for folder in {*file.parents, *Path(os.path.realpath(file)).parents}:
            self._add(folder)

    def gone(self, path: str) -> str | None:
        """Return a parent of a missing file that has vanished or been emptied since the run read from it, or None."""
        file = Path(path).absolute()
        for folder in (*file.parents, *Path(os.path.realpath(file)).parents):
            if self._knows(folder) and not _holds_anything(folder):
                return str(folder)
        return None

    def _knows(self, folder: Path) -> bool:
        slot, digest = _slot_and_hash(folder)
        if self._hashes.get(slot) == digest:
            return True
        if (table := self._table()) is None:
            return False
        with contextlib.suppress(OSError), open(table, "rb", buffering=0) as file:
            return os.pread(file.fileno(), _HASH_BYTES, slot * _HASH_BYTES) == digest
        return False

    def _add(self, folder: Path) -> None:
        slot, digest = _slot_and_hash(folder)
        self._hashes[slot] = digest
        if (table := self._table()) is None:
            return
        with contextlib.suppress(OSError):
            table.parent.mkdir(exist_ok=True)
            with open(os.open(table, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                os.pwrite(file.fileno(), digest, slot * _HASH_BYTES)

    def _table(self) -> Path | None:
        scratch = self._scratch_folder()
        return None if scratch is None else Path(scratch, "reading", "folders")


def _slot_and_hash(folder: Path) -> tuple[int, bytes]:
    digest = hashlib.blake2b(os.fsencode(folder), digest_size=_HASH_BYTES).digest()
    return int.from_bytes(digest, "little") % _SLOTS, digest


def _holds_anything(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is not None
    except PermissionError:  # one may be allowed through a folder without being allowed to list it
        return True
    except OSError:
        return False


class BadFileError(VideoError):
    """Raised when the file itself is bad, so that it will fail again for as long as it matches `stamp`."""

    stamp: str

    @classmethod
    def of(cls, error: VideoError, identity: Identity) -> "BadFileError":
        """Return `error` with a stamp. `identity` must be from before the read: a download may have ended since."""
        stamped = cls(str(error), error.source)
        stamped.stamp = json.dumps(identity)
        return stamped


def is_unchanged(stamp: str) -> bool:
    """Return whether the file still has the size and times in a `BadFileError`'s stamp."""
    path, *then = json.loads(stamp)
    try:
        return tuple(then) == stamp_of(os.stat(path))
    except OSError:
        return False


class Retries:
    """Retries the reads of one session. `timeout` is the seconds that all tries of one read may take together."""

    def __init__(self, timeout: float, folders: KnownFolders) -> None:
        self._timeout = timeout
        self._folders = folders
        self._reported_at = -math.inf
        self._reported_by = 0  # a forked worker has said nothing yet

    def run(
        self,
        name: str,
        work: Callable[[], T],
        *,
        place: Callable[[], str | bytes | Stored] | None = None,
        deadline: float | None = None,
        extend: Callable[[float], None] = lambda seconds: None,
    ) -> T:
        """Call `work` until it returns, backing off after each transient error. `work` is never interrupted.

        Args:
            name: The path or URL that `work` reads, as messages should give it.
            work: Reads it from the start. `video.sources.read_errors.fault_of` classifies what it raises.
            place: Returns the path at which `work` looked for the file, where that is not `name`.
            deadline: When to give up, by `time.monotonic`. By default, `timeout` from now.
            extend: Called with the seconds added to the deadline, since a wait that a server asks for does not count.

        Raises:
            Exception: At once, what `work` raised, if the file is at fault or is absent from healthy storage. Once the
                time is up, one whose fault is "passing": a VideoError if `work` raised one, or else a TimeoutError.
        """
        started = time.monotonic()
        deadline = started + self._timeout if deadline is None else deadline
        pause, cause, reported = _FIRST_PAUSE_S, None, False
        granted = 0.0  # the seconds that servers have asked us to wait
        while True:
            try:
                result = work()
                break
            except Exception as error:
                latest = self._transient_cause(error, _local_path(place() if place else name), cause)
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
                    raise self._timeout_error(error, name, cause) from error
            if not reported and self._should_report(time.monotonic() - started + asked):
                console.say(f"Waiting up to {console.seconds(left)} for {name!r}: {cause}", every_rank=True)
                reported, self._reported_by, self._reported_at = True, os.getpid(), time.monotonic()
            time.sleep(max(asked, min(pause, left / 2)))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

        if reported:
            console.say(f"{name!r} is back after {console.seconds(time.monotonic() - started)}.", every_rank=True)
        if path := _local_path(place() if place else name):
            self._folders.found(path)
        return result

    def _transient_cause(self, error: Exception, path: str | None, last_cause: str | None) -> str | None:
        """Return the cause of a transient error, or None if waiting cannot help."""
        fault = fault_of(error)
        if fault == "passing":
            return error.cause if isinstance(error, VideoError) else places.without_secrets(cause_of(error))
        if fault == "absent" and path is not None:
            if folder := self._folders.gone(path):
                return f"the folder {folder!r}, which this run has read from, is gone or empty"
            # The storage may have come back between the read and that check.
            if last_cause != _WAS_MISSING and os.path.exists(path):
                return _WAS_MISSING
        return None

    def _should_report(self, waited_s: float) -> bool:
        was_quiet = self._reported_by != os.getpid() or time.monotonic() - self._reported_at >= _QUIET_S
        return waited_s >= _BRIEF_S or was_quiet

    def _timeout_error(self, error: Exception, name: str, cause: str) -> Exception:
        text = f"{cause} (retried within video_timeout, {self._timeout:g} s)"
        if isinstance(error, VideoError):
            return VideoError(f"Cannot read video {name!r}: {text}", error.source, fault="passing")
        return TimeoutError(errno.ETIMEDOUT, text, name)


def _local_path(place: str | bytes | Stored) -> str | None:
    if isinstance(place, Stored):
        return place.holder
    if isinstance(place, bytes):
        return None
    path = place.removeprefix("file://")
    return path if places.may_be_path(path) else None

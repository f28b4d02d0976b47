"""Waits out faults that pass, for any file or URL that a run reads."""

import errno
import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from trainfeed.errors import VideoError
from trainfeed.reading.known_folders import KnownFolders
from trainfeed.runtime import console
from trainfeed.video import places
from trainfeed.video.faults import LONGEST_WAIT_S, asked_wait, fault_of
from trainfeed.video.stored import Stored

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
            work: Reads it from the start. `video.faults.fault_of` judges what it raises.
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

"""The errors that trainfeed raises on purpose."""

from typing import Literal

Fault = Literal["file", "absent", "passing"]


class TrainfeedError(Exception):
    """Base class. The message says what is wrong and what to do."""


class SettingsError(TrainfeedError, ValueError):
    """A setting is unknown or invalid, or cannot apply to this run."""


class HookError(TrainfeedError, RuntimeError):
    """The installed framework lacks something that trainfeed needs."""


class ScheduleError(TrainfeedError, RuntimeError):
    """The run cannot train what its plan says."""


class DataError(TrainfeedError, RuntimeError):
    """The dataset or the collator failed, or too many rows are unusable."""


class VideoError(TrainfeedError, RuntimeError):
    """A video cannot be read. The message names the source and the cause.

    Attributes:
        source: The path or URL as it was given, or a description of the bytes. None if unknown.
        fault: Whether trying again can help. "file": no, the video itself or the request is at fault. "absent": there
            is no such file. "passing": the fault is on the way to the file, such as a timeout, an I/O error or a cut
            connection, and says nothing about the video.
    """

    def __init__(self, message: str, source: str | None = None, *, fault: Fault = "file") -> None:
        super().__init__(message)
        self.source = source
        self.fault: Fault = fault


class CheckpointError(TrainfeedError, ValueError):
    """A run cannot resume from the checkpoint that it was given."""


class Stopped(SystemExit):
    """A signal ended the run, after a whole checkpoint was saved. Uncaught, it exits with 128 + the signal's number."""

    status = "stopped"  # in run.json

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.message = message

    def __str__(self) -> str:
        return self.message

"""Defines the errors that trainfeed raises on purpose."""

from typing import Literal

Fault = Literal["file", "absent", "passing"]
_CANNOT_READ = "Cannot read video {!r}: "


class TrainfeedError(Exception):
    """The base class of trainfeed's errors. The message says what is wrong and what to do."""


class SettingsError(TrainfeedError, ValueError):
    """Raised when a setting is unknown or invalid, or cannot apply to this run."""


class HookError(TrainfeedError, RuntimeError):
    """Raised when the installed framework lacks something that trainfeed needs."""


class ScheduleError(TrainfeedError, RuntimeError):
    """Raised when the run cannot train the steps that it planned."""


class DataError(TrainfeedError, RuntimeError):
    """Raised when the dataset or the collator fails, or when too many rows are unusable."""


class VideoError(TrainfeedError, RuntimeError):
    """Raised when a video cannot be read. The message names the source and the cause.

    Attributes:
        source: The path or URL as it was given, or a description of the bytes. None if unknown.
        fault: Whether trying again can help. `"file"`: it cannot, because the video or the request is invalid.
            `"absent"`: the file does not exist. `"passing"`: the error is transient, such as a timeout, an I/O error
            or a dropped connection, and says nothing about the video.
    """

    def __init__(self, message: str, source: str | None = None, *, fault: Fault = "file") -> None:
        super().__init__(message)
        self.source = source
        self.fault: Fault = fault

    @classmethod
    def unreadable(cls, source: str, cause: str, fault: Fault = "file") -> "VideoError":
        """Return an error with the usual message, which names the source and then the cause."""
        return cls(_CANNOT_READ.format(source) + cause, source, fault=fault)

    @property
    def cause(self) -> str:
        """The message without the name of the source."""
        return str(self).removeprefix(_CANNOT_READ.format(self.source))


class CheckpointError(TrainfeedError, ValueError):
    """Raised when a run cannot resume from the checkpoint that it was given."""


class Stopped(SystemExit):
    """Raised when a signal ends the run, after a complete checkpoint was saved.

    If it is not caught, the process exits with 128 + the signal's number.
    """

    status = "stopped"  # in run.json

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.message = message

    def __str__(self) -> str:
        return self.message

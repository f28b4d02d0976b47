"""The errors that trainfeed raises on purpose."""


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
    """A video cannot be read. The message names the source and the cause."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message)
        self.source = source

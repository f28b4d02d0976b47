"""Decides what an error means for the row that raised it. `check`, `prepare` and training all use this module."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from trainfeed.errors import Fault, HookError, SettingsError, VideoError
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.retries import BadFileError
from trainfeed.rows import events
from trainfeed.rows.events import Action, RowEvent
from trainfeed.runtime.console import count
from trainfeed.video.sources import places
from trainfeed.video.sources.read_errors import fault_of

_MAX_TEXT = 500


class CutsMediaError(ValueError):
    """The truncated row has fewer tokens than its media need."""


class NoLabelError(ValueError):
    """No token of the row carries loss, so it would teach nothing."""


class CannotFitError(ValueError):
    """`fit_videos` cannot bring the row under the length limit."""


@dataclass(frozen=True)
class TagCount:
    """Counts the tags and the files that a row has for one kind of media."""

    kind: str
    tag: str
    tags: int
    files: int

    def __str__(self) -> str:
        return f"{count(self.tags, f'{self.tag} tag')} and {count(self.files, self.kind)}"


class TagError(ValueError):
    """A row's media tags do not match its media."""

    @classmethod
    def of(cls, counts: Sequence[TagCount]) -> "TagError":
        """Describe the mismatch, given the counts of every kind. Data sets often use one kind's tag for another."""
        extra = next((each for each in counts if each.tags > each.files), None)
        untagged = next((each for each in counts if each.tags < each.files), None)
        if extra and untagged:
            return cls(f"it has {extra}, but {untagged}. Replace {extra.tag} with {untagged.tag} in the row's text")
        if extra and not extra.files and (other := next((each for each in counts if each.files), None)):
            return cls(f"it has {extra}, besides {other}. Remove {extra.tag} from the row's text")
        return cls(f"it has {extra or untagged}")


@dataclass(frozen=True)
class MediaFolder:
    """Names the folder in which the framework looks for a relative path, besides the working folder."""

    setting: str  # the framework's name for it
    path: str  # empty if it is not set


_REASONS = {
    CutsMediaError: events.CUTS_MEDIA,
    CannotFitError: events.CANNOT_FIT,
    NoLabelError: events.NO_LABEL,
    TagError: events.INVALID,
}


def is_a_bad_row(error: BaseException) -> bool:
    """Return whether the error is known to come from the row itself, so that only this row is lost."""
    return isinstance(error, (VideoError, MediaError, *_REASONS))


def ends_the_run(error: BaseException) -> bool:
    """Return whether the error is known to come from the installation or the settings, and not from a row."""
    return isinstance(error, ImportError | HookError | SettingsError)


def event_for_error(
    row: int | None, action: Action, error: BaseException, folder: MediaFolder | None = None
) -> RowEvent:
    """Return the event for a row that is dropped or skipped because of `error`."""
    if isinstance(error, VideoError):
        stamp = error.stamp if isinstance(error, BadFileError) else None
        detail = str(error) + _places_tried(error.source, error.fault, folder)
        return RowEvent(row, action, events.UNREADABLE, detail, error.source, bad=True, fault=error.fault, stamp=stamp)
    if isinstance(error, MediaError):
        reason = events.UNREADABLE_AUDIO if error.kind == "audio" else events.UNREADABLE_IMAGE
        detail = str(error) + _places_tried(error.source, error.fault, folder)
        return RowEvent(row, action, reason, detail, bad=True, fault=error.fault, other_media=error.source)
    for kind, reason in _REASONS.items():
        if isinstance(error, kind):
            return RowEvent(row, action, reason, str(error), bad=True)
    detail = places.without_secrets(f"{type(error).__name__}: {error}")[:_MAX_TEXT]
    fault: Fault | None = "passing" if fault_of(error) == "passing" else None
    return RowEvent(row, action, events.INVALID, detail, bad=True, fault=fault)


def _places_tried(source: str | None, fault: Fault, folder: MediaFolder | None) -> str:
    # A name that starts with "<" stands for bytes in a row.
    if fault != "absent" or source is None or os.path.isabs(source) or "://" in source or source.startswith("<"):
        return ""
    if folder is not None and places.is_url_or_reference(folder.path):
        return f". It was looked for under {places.shown(folder.path)!r}, the {folder.setting}."
    tried = [os.path.join(os.getcwd(), source)]
    advice = ""
    if folder is not None:
        if folder.path:
            tried.append(os.path.join(os.getcwd(), folder.path, source))
        advice = f" Set {folder.setting} to the folder that such paths start from."
    return f". It was looked for at {' and at '.join(map(repr, dict.fromkeys(tried)))}.{advice}"

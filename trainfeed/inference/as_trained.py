"""Joins a checkpoint's record with what the user sets, which wins, and says where the two differ."""

import dataclasses
import importlib.util
import os
from dataclasses import dataclass
from typing import Any

from trainfeed.inference.limits import ALLOWED, Limits, name_in
from trainfeed.inference.record import FILE, VideoRecord
from trainfeed.reading.reader import READER_VERSION
from trainfeed.runtime.console import count
from trainfeed.settings import Settings

_NEED_OUR_READER = ("video_sampling", "max_lost_frames", "fit_videos", "video_archives", "video_cache_dir")


@dataclass(frozen=True)
class AsTrained:
    """Holds how to read video at inference.

    Attributes:
        settings: For the session. Those from the record are not in `given`, so they never end a run.
        limits: The limits of training that the user did not set, by the framework's names. The adapter applies them.
        lines: For `console.say`.
    """

    settings: Settings
    limits: Limits
    lines: list[str]


def as_trained(
    record: VideoRecord | None,
    settings: Settings,
    framework: str,
    given: Limits,
    serves: bool = False,
    why_no_fit: str | None = None,
) -> AsTrained:
    """Return how to read video for a model.

    Args:
        record: The model's, from `record.find`.
        settings: The user's. Only those in `settings.given` win over the record.
        framework: The one that runs now, as a key of `limits.ALLOWED`.
        given: The limits that the user set explicitly, from `limits.in_force`.
        serves: Whether the requests come from a server's clients, who get no archives.
        why_no_fit: Why `fit_videos` cannot apply here, if it cannot.

    Raises:
        SettingsError: The user set something that cannot apply.
    """
    if serves:
        settings.refuse(["video_archives"], "a server's clients must not read files that stock would refuse them")
    if why_no_fit:
        settings.refuse(["fit_videos"], why_no_fit)
    if record is None:
        return AsTrained(settings, {}, [f"The model has no {FILE}, so video is read with this run's own settings."])

    limits = {own: value for name, value in record.limits.items() if (own := name_in(framework, name))}
    user = {**{name: getattr(settings, name) for name in settings.given}, **given}
    trained = {**record.settings, **limits}
    differences = [
        f"{name} is {value} (training: {trained.get(name, 'not set')})"
        for name, value in sorted(user.items())
        if trained.get(name) != value and (name in trained or (name in given and record.framework == framework))
    ]
    inherited = {name: value for name, value in record.settings.items() if name not in settings.given}
    if record.archives and not serves and "video_archives" not in settings.given:
        inherited["video_archives"] = tuple(filter(os.path.isfile, record.archives)) or None
        if missing := len(record.archives) - len(inherited["video_archives"] or ()):
            differences.append(f"{count(missing, 'archive')} of training cannot be found (set video_archives)")
    for name, why in _cannot_apply(inherited, settings, why_no_fit).items():
        if (value := inherited.pop(name, None)) not in (None, getattr(settings, name)):
            setting = name if name == "video_archives" else f"{name}: {value}"
            differences.append(f"{setting} does not apply, because {why}")
    differences += _differences_of_origin(record, framework)

    line = "Video is read as in training" + (f", except: {'; '.join(differences)}." if differences else ".")
    unset = {name: value for name, value in limits.items() if name not in given}
    return AsTrained(dataclasses.replace(settings, **inherited), unset, [line])


def _cannot_apply(inherited: dict[str, Any], settings: Settings, why_no_fit: str | None) -> dict[str, str]:
    """Return the settings that cannot be taken from the record, each with the reason."""
    reasons = {"fit_videos": why_no_fit} if why_no_fit else {}
    backend = inherited.get("video_backend", settings.video_backend)
    if not settings.video_cache_dir:
        reasons["video_cache_format"] = "there is no video_cache_dir"
    if backend in ("torchcodec", "decord") and not importlib.util.find_spec(backend):
        reasons["video_backend"] = "it is not installed"
    if backend == "stock":
        needs = [name for name in _NEED_OUR_READER if getattr(settings, name) != getattr(Settings, name)]
        if needs:
            reasons["video_backend"] = f"{needs[0]} needs trainfeed's reader"
        else:
            reasons.update(dict.fromkeys(_NEED_OUR_READER, "video_backend is stock"))
    return reasons


def _differences_of_origin(record: VideoRecord, framework: str) -> list[str]:
    found = []
    if record.framework not in ALLOWED:
        found.append("a script trained it, whose rate and sizes are not known")
    elif record.framework != framework:
        lost = ", ".join(name for name in record.limits if not name_in(framework, name))
        text = f"{record.framework} trained it, which chooses and resizes frames by other rules"
        found.append(f"{text} (not applied: {lost})" if lost else text)
    if record.reader_version != READER_VERSION:
        found.append("another version of trainfeed's reader trained it")
    if record.ignored:
        found.append(f"these names in {FILE} are ignored: {', '.join(record.ignored)}")
    return found

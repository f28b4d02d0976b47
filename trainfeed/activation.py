"""Whether trainfeed is on in this process, and how that reaches worker processes."""

import importlib
import json
import os
from typing import Any

from trainfeed import __version__, console, patching, scratch
from trainfeed.errors import HookError
from trainfeed.settings import Settings, VideoSettings

_VARIABLE = "_TRAINFEED_ACTIVE"
_active: tuple[str, Settings] | None = None


def activate(hooks: str, settings: Settings) -> None:
    """`hooks` names a module whose `install(settings)` applies what the main process and its workers all need."""
    from trainfeed.video import backends, training

    if settings.video_backend in ("torchcodec", "decord"):
        backends.require(settings.video_backend)
    deactivate()
    training.forget_bad_videos()
    scratch.create()
    os.environ[_VARIABLE] = json.dumps({name: getattr(settings, name) for name in settings.given})
    _install(hooks, settings)


def _install(hooks: str, settings: Settings) -> None:
    global _active
    _active = hooks, settings
    importlib.import_module(hooks).install(settings)


def deactivate() -> None:
    global _active
    _active = None
    patching.undo_all()


def is_active() -> bool:
    return _active is not None


def settings() -> Settings:
    if _active is None:
        raise HookError("trainfeed is not switched on in this process.")
    return _active[1]


def video_settings() -> VideoSettings:
    video = settings().video
    if video is None:
        raise HookError("trainfeed's reader is not switched on in this process.")
    return video


def tokens_key() -> str:
    """Whatever in the settings or the code can change a row's tokens."""
    from trainfeed.video.training import READER_VERSION

    video = settings().video
    return "stock" if video is None else f"{video.sampling}-{READER_VERSION}"


class Token:
    """Switches trainfeed on wherever it is unpickled. Its pickle is also part of the `datasets` cache key."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (Token, ()) if _active is None else (_arrive, (_active[0], tokens_key()))


def _arrive(hooks: str, key: str) -> Token:
    if _active is None and _VARIABLE in os.environ:
        _install(hooks, Settings.load(json.loads(os.environ[_VARIABLE]), {}))
    return Token()


def announce(framework: str, own_loop: str | None = None) -> None:
    active = settings()
    reader = "the framework's own reader"
    if video := active.video:
        reader = f"{'pyav' if video.backend == 'auto' else video.backend}, {video.sampling} sampling"
        if video.cache_dir:
            reader += f", {video.cache_format} frame cache of {video.cache_gb:g} GB in {video.cache_dir!r}"
    others = ", ".join(f"{name}={getattr(active, name)}" for name in sorted(active.given) if name[:6] != "video_")
    console.say(
        f"trainfeed {__version__} is on, in {framework}",
        f"  video: {reader}",
        f"  other settings: {others or 'the defaults'}",
        *[f"  {own_loop} has a loop of its own: it gets the reader, but no plan, ledger or timing"] * bool(own_loop),
    )

"""Switches the video reader on for a whole process and its workers: `enable`, `disable` and TRAINFEED_ENABLE.

The environment carries the switch and the settings to each new process, where the start-up hook finds them.
"""

import multiprocessing
import os
import sys

from swift_ext.modules import MODULE_PATHS
from swift_ext.vllm_inputs import add_times
from trainfeed._version import __version__
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console, workers
from trainfeed.runtime.patching import Patches
from trainfeed.runtime.session import Session
from trainfeed.settings import ENABLE_VARIABLE, READER_SETTINGS, Settings
from trainfeed.video.sources.source import SourceLike

_changes = Patches()  # what `enable` has done besides installing the reader


class _EnabledSession(ReadingSession):
    """The reader of a process that has no run. Its workers know nothing of each other, except through the cache."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, _locate)
        if self.reader:
            self.reader.waits_for_cache = True

    def install(self) -> None:
        super().install()
        for module in MODULE_PATHS["qwen_templates"] if self.reader else ():  # as in `swift rollout`
            self.patches.wrap_on_import(module, "Qwen2VLTemplate.replace_tag", add_times)


def enable(**settings: object) -> None:
    """Make qwen-vl-utils and transformers read video through trainfeed, in this process and in its workers.

    This is the same as setting `TRAINFEED_ENABLE=1` and a `TRAINFEED_<NAME>` variable for each setting, and it sets
    them. Call it before workers start, and before `ray.init`. Calling it again replaces the settings. While a
    framework's run has trainfeed on, or a trainer is attached, the reader of that run is used instead.

    Args:
        **settings: `max_lost_frames`, and those of `Settings` that start with `video_`. They win over the variables.

    Raises:
        SettingsError: A setting is unknown or invalid, or needs a trainer.
    """
    Settings.load(settings, {}).refuse(sorted(settings.keys() - READER_SETTINGS), "enable only switches the reader on")
    was_on = Session.fallback is not None or workers.is_enabled()
    disable()
    _switch_on(Settings.load(settings))
    if Session.find():
        console.say("A run that has trainfeed on keeps its own settings. Those of enable apply after it.")
    if not was_on and (ray := sys.modules.get("ray")) and ray.is_initialized():
        console.say("Ray is already running, so its workers do not get these settings. Call enable before ray.init.")


def disable() -> None:
    """Undo `enable` or `TRAINFEED_ENABLE`, here and for workers that start later. A framework's run keeps trainfeed."""
    Session.set_fallback(None)
    _changes.undo()
    os.environ.pop(ENABLE_VARIABLE, None)


def follow_the_variable() -> None:
    """Switch the reader on, as the variable asks. The start-up hook calls this once a library needs it."""
    if Session.fallback is None:
        _switch_on(Settings.load())


def _switch_on(settings: Settings) -> None:
    Session.set_fallback(session := _EnabledSession(settings))
    for name, value in workers.variables_for(settings).items():
        _changes.register(os.environ, name, value)
    _changes.when_imported("ray", workers.reach_ray)
    if multiprocessing.parent_process() is None:
        console.say(
            f"trainfeed {__version__} reads video for qwen-vl-utils and transformers ({session.describe_reader()})"
        )


def _locate(text: str) -> SourceLike:
    """Find a video by its name. ms-swift has more ways, which it adds to the backends that ours replaces."""
    if "swift.template" in sys.modules or "swift.llm" in sys.modules:
        from swift_ext.video.video_hooks import locate

        return locate(text)
    return text

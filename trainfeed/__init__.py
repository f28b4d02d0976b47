"""trainfeed gives LLaMA-Factory and ms-swift fast video reading, exact epochs and step timing.

Use `attach` and `detach` with a `transformers.Trainer` of your own, and `read_video` and `probe_video` to read videos
without training. `enable` gives the reader to any program that uses qwen-vl-utils or transformers, and
`load_video` reads a video as a model was trained on it.

`Settings` lists every setting. All errors that are exported here derive from `TrainfeedError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainfeed._version import __version__ as __version__
from trainfeed.errors import DataError, HookError, ScheduleError, SettingsError, TrainfeedError, VideoError

if TYPE_CHECKING:
    from trainfeed.enabling import disable, enable
    from trainfeed.inference.load_video import LoadedVideo, load_video
    from trainfeed.rows.media_columns import refer_to_videos
    from trainfeed.settings import Settings
    from trainfeed.trainer.attachment import attach, detach
    from trainfeed.video.api import Clip, VideoInfo, probe_video, read_video

__all__ = [
    "Clip",
    "DataError",
    "HookError",
    "LoadedVideo",
    "ScheduleError",
    "Settings",
    "SettingsError",
    "TrainfeedError",
    "VideoError",
    "VideoInfo",
    "attach",
    "detach",
    "disable",
    "enable",
    "load_video",
    "probe_video",
    "read_video",
    "refer_to_videos",
]

# Loaded on first use, so that `import trainfeed` pulls in neither PyAV nor torch.
_LAZY_MODULES = {
    "Settings": "settings",
    "refer_to_videos": "rows.media_columns",
    "attach": "trainer.attachment",
    "detach": "trainer.attachment",
    **dict.fromkeys(("enable", "disable"), "enabling"),
    **dict.fromkeys(("LoadedVideo", "load_video"), "inference.load_video"),
    **dict.fromkeys(("Clip", "VideoInfo", "probe_video", "read_video"), "video.api"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'trainfeed' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainfeed.{_LAZY_MODULES[name]}"), name)

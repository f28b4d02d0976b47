"""Writes and reads `trainfeed_video.json`, which says how a model's videos were read in training.

The file comes with downloaded models, so it is untrusted. Only listed names are taken from it, each value is checked,
and none of them is a folder, a glob or an address.
"""

import contextlib
import dataclasses
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainfeed.errors import SettingsError, TrainfeedError
from trainfeed.inference.limits import ALLOWED, SWIFT, Limits, Parse, in_force
from trainfeed.reading.reader import READER_VERSION
from trainfeed.runtime import json_files
from trainfeed.settings import Settings
from trainfeed.video.sources.archives.lookup import files_matching

FILE = "trainfeed_video.json"
MAX_BYTES = 4 << 20
# The settings that shape frames, or decide whether a video can be used.
SETTINGS = (
    *("video_backend", "video_sampling", "video_cache_format", "video_archive_encoding"),
    *("max_lost_frames", "fit_videos"),
)
_ARCHIVE = re.compile(r"/(?!.*://)[^\0]{0,4000}\.(zip|z\d\d+|tar|tgz)[^/\0]{0,40}", re.IGNORECASE)  # or a volume of one


@dataclass(frozen=True)
class VideoRecord:
    """Holds how a run read its videos.

    Attributes:
        framework: A key of `limits.ALLOWED`, or "transformers" for a script that has its own collator.
        settings: The values of those in `SETTINGS`.
        limits: The framework's own limits, by its own names.
        archives: The files that `video_archives` matched. Globs would let a downloaded model search a whole disk.
        reader_version: Of the reader that trained it.
        ignored: The names in the file that this version does not take from it. They are not written again.
    """

    framework: str
    settings: Mapping[str, Any]
    limits: Limits
    archives: tuple[str, ...] = ()
    reader_version: int = READER_VERSION
    ignored: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of_run(cls, settings: Settings, framework: str, options: Mapping[str, object]) -> "VideoRecord":
        """Return the record of a run. `options` are the framework's arguments; its variables are read here."""
        framework = SWIFT if framework == "Megatron-SWIFT" else framework
        limits = {}
        for name, value in in_force(framework, options).items():
            with contextlib.suppress(ValueError):  # such as a variable that is meant for another program
                limits[name] = ALLOWED[framework][name](value)
        values = {name: getattr(settings, name) for name in SETTINGS}
        if not settings.video_cache_dir:
            values["video_cache_format"] = "raw"
        archives: list[str] = []
        with contextlib.suppress(SettingsError):  # they have gone since the run began
            archives = list(filter(_ARCHIVE.fullmatch, files_matching(settings.video_archives or ())))
        is_small = sum(len(ascii(path)) + 8 for path in archives) < MAX_BYTES // 2
        return cls(framework, values, limits, tuple(archives) if is_small else ())

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write the file into a model's folder, atomically."""
        fields = dataclasses.asdict(self)
        del fields["ignored"]
        json_files.write(Path(folder, FILE), fields)

    @classmethod
    def read(cls, path: Path) -> "VideoRecord | None":
        """Return the record in a file, or None if there is no file. Raise TrainfeedError if it is invalid."""
        if not path.exists():
            return None
        try:
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is not a file of at most {MAX_BYTES >> 20} MiB")
            return cls._checked(json_files.read(path) or {})
        except (ValueError, RecursionError, OSError) as error:
            advice = "Fix it, or delete it to read video with the defaults."
            raise TrainfeedError(f"Cannot use {str(path)!r}: {error}. {advice}") from None

    @classmethod
    def _checked(cls, stored: json_files.Record) -> "VideoRecord":
        kinds = {"framework": str, "settings": dict, "limits": dict, "archives": list, "reader_version": int}
        for name, kind in kinds.items():
            if not isinstance(stored.get(name), kind):
                raise ValueError(f"its {name!r} is missing, or of the wrong type")
        for path in stored["archives"]:
            if not isinstance(path, str) or not _ARCHIVE.fullmatch(path):
                raise ValueError(f"its archive {reprlib.repr(path)} is not the full path of a zip or tar file")
        framework = stored["framework"] if stored["framework"] in ALLOWED else "transformers"
        parsers = {name: Settings.__dataclass_fields__[name].metadata["parse"] for name in SETTINGS}
        settings, limits = _parsed(stored["settings"], parsers), _parsed(stored["limits"], ALLOWED.get(framework, {}))
        ignored = sorted((stored["settings"].keys() - settings.keys()) | (stored["limits"].keys() - limits.keys()))
        shown = tuple(map(reprlib.repr, ignored[:10]))
        return cls(framework, settings, limits, tuple(stored["archives"]), stored["reader_version"], shown)


def _parsed(values: Mapping[str, object], parsers: Mapping[str, Parse]) -> dict[str, Any]:
    parsed = {}
    for name in [name for name in parsers if name in values]:
        value = values[name]
        try:
            if not isinstance(value, str | int | float) or len(str(value)) > 64:
                raise ValueError("a number or a word")
            parsed[name] = parsers[name](value)
        except ValueError as error:
            raise ValueError(f"its {name} must be {error}, and is {reprlib.repr(value)}") from None
    return parsed


def find(model: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> VideoRecord | None:
    """Return the record of a model or an adapter, or None if it has none.

    Args:
        model: A folder, or an id on the Hugging Face Hub. With adapters, give the last one: it was trained last.
        subfolder: Where the model lies inside that.
        **hub_options: `revision`, `token` and `cache_dir`, as for `from_pretrained`.
    """
    if os.path.exists(model) or not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", os.fspath(model)):
        return VideoRecord.read(Path(model, subfolder, FILE))
    from transformers.utils import cached_file

    try:
        return VideoRecord.read(Path(cached_file(model, FILE, subfolder=subfolder, **hub_options)))
    except OSError:  # there is no such file. If the model is out of reach too, its own loader says why
        return None

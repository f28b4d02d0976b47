"""Defines the settings, and reads them from a mapping and from the environment."""

import codecs
import contextlib
import dataclasses
import difflib
import glob
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from trainfeed.errors import SettingsError

# The reader has its own copies of these two, since it does not import the settings. mypy checks that they agree.
Backend = Literal["auto", "pyav", "torchcodec", "decord"]
Sampling = Literal["exact", "fast"]
CacheFormat = Literal["raw", "jpeg"]

ENV_PREFIX = "TRAINFEED_"
_NOT_SETTINGS = {"TRAINFEED_NO_HOOK"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_UNSET = ("", "none", "null")


@dataclass(frozen=True)
class VideoSettings:
    """The settings that the video reader needs."""

    backend: Backend
    sampling: Sampling
    timeout: float
    cache_dir: str | None
    cache_gb: float
    cache_format: CacheFormat
    max_lost_frames: float = 0.1


@dataclass(frozen=True)
class Settings:
    """All of trainfeed's settings, with their defaults. `Settings.load` validates values; the constructor does not.

    Attributes:
        video_backend: The library that decodes video: `"auto"` (PyAV), `"pyav"`, `"torchcodec"` or `"decord"`.
            `"stock"` keeps the framework's own reader.
        video_sampling: `"exact"` reads the frames that the framework picks. `"fast"` replaces each one with the frame
            in the same interval that is cheapest to decode.
        video_timeout: The time limit in seconds for reading one video, image or audio file, including retries.
        video_cache_dir: The folder of the frame cache. None turns the cache off.
        video_cache_gb: The size in GB (`10**9` bytes) at which the run stops adding to the frame cache.
        video_cache_format: How the frame cache stores frames. `"raw"` is lossless; `"jpeg"` is smaller but lossy.
        max_bad_rows: The run stops if more rows than this are unusable at one time. None means 1% of the training rows.
        drop_last: Overrides the framework's `dataloader_drop_last`. None keeps the framework's value.
        save_every_epochs: Saves an extra checkpoint at each multiple of this many epochs. None saves no extra ones.
        keep_packing_tail: Whether LLaMA-Factory's pre-training packing keeps the tokens left over in each batch.
        tune_loader: Whether to choose the loader's number of workers and prefetch factor, if you did not set them.
        linear_patch_embedding: Whether to run a Conv3d patch embedding as a matrix product. None means on torch 2.9.
        timing: Whether to time steps, measure resource use and detect stalls.
        given: The names of the settings that you set. This is not a setting: `Settings.load` fills it in.
        max_lost_frames: A row is bad if its video has lost more than this fraction of its frames, from 0 to 1.
        save_on_signal: Whether SIGTERM and SIGUSR1 make all ranks finish the step, save and stop.
        light_batches: Whether batches hold Qwen-VL pixels as uint8, which are converted to floats on the device.
        balance_steps: Whether to arrange each step's samples so that ranks and micro-batches get similar work. None
            turns this on for a dataset with media, if it does not change the gradient.
        video_archives: Glob patterns of zip, tar and tar.gz files. Media that is not on disk is looked for in them.
        fit_videos: Whether a row over the length limit keeps all its text, and gets fewer, then smaller, frames.
        video_archive_encoding: The text encoding of the file names in a zip that does not mark them as UTF-8.
    """

    video_backend: Backend | Literal["stock"] = "auto"
    video_sampling: Sampling = "exact"
    video_timeout: float = 120.0
    video_cache_dir: str | None = None
    video_cache_gb: float = 50.0
    video_cache_format: CacheFormat = "raw"
    max_bad_rows: int | None = None
    drop_last: bool | None = None
    save_every_epochs: float | None = None
    keep_packing_tail: bool = True
    tune_loader: bool = True
    linear_patch_embedding: bool | None = None
    timing: bool = True
    # A default that cannot apply is only reported. A setting in `given` that cannot apply is an error.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    _: KW_ONLY  # so that the released ones keep their positions
    max_lost_frames: float = 0.1
    save_on_signal: bool = False
    light_batches: bool = True
    balance_steps: bool | None = None
    video_archives: tuple[str, ...] | None = None
    fit_videos: bool = False
    video_archive_encoding: str = "utf-8"

    @classmethod
    def load(cls, values: Mapping[str, Any] | None = None, environ: Mapping[str, str] | None = None) -> "Settings":
        """Read and validate settings.

        Args:
            values: Settings by name, as values or as text. They override the environment variables.
            environ: Where to look for `TRAINFEED_<NAME>` variables. None means the process's environment.

        Raises:
            SettingsError: A name is unknown, a value is invalid, or two settings contradict each other.
        """
        environ = os.environ if environ is None else environ
        found = {
            name.removeprefix(ENV_PREFIX).lower(): (name, value)
            for name, value in environ.items()
            if name.startswith(ENV_PREFIX) and name not in _NOT_SETTINGS
        }
        found.update({str(name): (str(name), value) for name, value in (values or {}).items()})
        parsed = {name: _parse(name, *written) for name, written in found.items()}
        parsed = {name: value for name, value in parsed.items() if value is not None}
        settings = cls(**parsed, given=frozenset(parsed))
        if settings.video_backend == "stock":
            settings.refuse(_NEED_THE_READER, "video_backend: stock keeps the framework's own reader")
        return settings

    @property
    def video(self) -> VideoSettings | None:
        """The video reader's settings, or None if `video_backend` is `"stock"`."""
        if self.video_backend == "stock":
            return None
        cache = self.video_cache_dir, self.video_cache_gb, self.video_cache_format
        return VideoSettings(self.video_backend, self.video_sampling, self.video_timeout, *cache, self.max_lost_frames)

    def as_dict(self) -> dict[str, Any]:
        """Return every setting by name."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "given"}

    def refuse(self, names: Iterable[str], because: str) -> None:
        """Raise `SettingsError` if the user turned on any of `names`. `because` says why they cannot apply."""
        for name in names:
            switched_off = getattr(self, name) == _OFF.get(name, object())
            if name in self.given and not switched_off:
                raise SettingsError(f"The trainfeed setting {name} cannot apply, because {because}. Remove it.")


_OFF = {
    "video_backend": "stock",
    "video_sampling": "exact",
    **dict.fromkeys(("keep_packing_tail", "tune_loader", "timing", "save_on_signal"), False),
    "light_batches": False,
    "balance_steps": False,
    "fit_videos": False,
}
_NEED_THE_READER = (
    "video_sampling",
    "video_cache_dir",
    "video_archives",
    "max_lost_frames",
    "light_batches",
    "fit_videos",
)
VIDEO_SETTINGS = (
    "video_backend",
    "video_sampling",
    "video_timeout",
    "video_cache_dir",
    "video_archives",
    "max_lost_frames",
)
TRAINER_SETTINGS = (
    "max_bad_rows",
    "drop_last",
    "save_every_epochs",
    "tune_loader",
    "timing",
    "save_on_signal",
    "light_batches",
    "balance_steps",
)


def parse_boolean(value: object) -> bool:
    """Return the boolean for true/false, yes/no, on/off or 1/0. Raise ValueError for anything else."""
    if str(value).strip().lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).strip().lower()]


def _one_of(*valid: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        text = str(value).strip().lower()
        if text not in valid:
            raise ValueError(f"one of {', '.join(valid)} (the nearest is {_nearest(text, valid)})")
        return text

    return parse


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _positive(value: object) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError("a number above 0")
    return _number(value)


def _fraction(value: object) -> float:
    if not 0 <= _number(value) <= 1:
        raise ValueError("a fraction from 0 to 1, such as 0.1")
    return _number(value)


def _count(value: object) -> int:
    if not (_number(value) >= 0 and _number(value).is_integer()):
        raise ValueError("a whole number of rows, 0 or more")
    return int(_number(value))


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value) or "://" in str(value):
        raise ValueError("the path of a folder")
    path = str(Path(value).expanduser().absolute())  # `..` after a link is left for the system to follow
    if os.path.isfile(path):
        raise ValueError("a folder, not a file")
    return path


def _encoding(value: object) -> str:
    try:
        b"a".decode(name := str(value).strip(), "replace")
    except LookupError:
        raise ValueError("the name of a text encoding, such as gbk") from None
    return codecs.lookup(name).name


def _globs(value: object) -> tuple[str, ...] | None:
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):  # from a variable
        with contextlib.suppress(yaml.YAMLError):
            value = yaml.load(value, yaml.BaseLoader)
    patterns = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    for pattern in patterns:
        is_text = isinstance(pattern, str | os.PathLike) and str(pattern).strip()
        if not is_text or "\0" in str(pattern) or "://" in str(pattern):
            raise ValueError("a glob of archives on a disk, such as '/data/**/*.zip', or a list of them")
    here = glob.escape(os.getcwd())
    return tuple(os.path.join(here, os.path.expanduser(str(pattern).strip())) for pattern in patterns) or None


_PARSERS: dict[str, Callable[[object], Any]] = {
    "video_backend": _one_of(*get_args(Backend), "stock"),
    "video_sampling": _one_of(*get_args(Sampling)),
    "video_timeout": _positive,
    "video_cache_dir": _folder,
    "video_cache_gb": _positive,
    "video_cache_format": _one_of(*get_args(CacheFormat)),
    "max_bad_rows": _count,
    "drop_last": parse_boolean,
    "save_every_epochs": _positive,
    "keep_packing_tail": parse_boolean,
    "tune_loader": parse_boolean,
    "linear_patch_embedding": parse_boolean,
    "timing": parse_boolean,
    "max_lost_frames": _fraction,
    "save_on_signal": parse_boolean,
    "light_batches": parse_boolean,
    "balance_steps": parse_boolean,
    "video_archives": _globs,
    "fit_videos": parse_boolean,
    "video_archive_encoding": _encoding,
}


def _nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


def _parse(name: str, written_as: str, value: object) -> Any:
    """Return the setting's value, or None for its default."""
    text = str(value).strip().lower()
    if name not in _PARSERS:
        nearest = _nearest(name.lower(), _PARSERS)
        if written_as != name:
            nearest = ENV_PREFIX + nearest.upper()
        raise SettingsError(
            f"Unknown trainfeed setting {written_as!r}. Did you mean {nearest}? The settings are {', '.join(_PARSERS)}."
        )
    if text in _UNSET:
        return None
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise SettingsError(f"The trainfeed setting {written_as} must be {error}; got {value!r}.") from None

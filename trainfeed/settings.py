"""Defines the settings, and reads them from a mapping and from the environment."""

import codecs
import contextlib
import dataclasses
import difflib
import glob
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from trainfeed.errors import SettingsError

# The reader has its own copies of these two, since it does not import the settings. mypy checks that they agree.
Backend = Literal["auto", "pyav", "torchcodec", "decord"]
Sampling = Literal["exact", "fast"]
CacheFormat = Literal["raw", "jpeg"]
_Group = Literal["video", "reader", "trainer"]

ENV_PREFIX = "TRAINFEED_"
ENABLE_VARIABLE = "TRAINFEED_ENABLE"
_NOT_SETTINGS = {"TRAINFEED_NO_HOOK", ENABLE_VARIABLE}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_UNSET = ("", "none", "null")


def _nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(valid), n=1, cutoff=0)[0]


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


def _group_size(value: object) -> int | None:
    if str(value).strip().lower() in ("false", "no", "off", "0", "1"):
        return None
    if not (_number(value) > 1 and _number(value).is_integer()):
        raise ValueError("the most rows in a group, such as 8, or false")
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


_backend = _one_of(*get_args(Backend), "stock")
_sampling = _one_of(*get_args(Sampling))
_cache_format = _one_of(*get_args(CacheFormat))


def _rules(parse: Callable[[object], object], *groups: _Group, off: object = dataclasses.MISSING) -> dict[str, Any]:
    """Return the metadata of a setting's field.

    Args:
        parse: Returns the value, or raises ValueError with a description of what is valid.
        groups: Where the setting is an error. "video": with a template that reads video itself. "reader": with
            `video_backend: stock`. "trainer": with a trainer that has a training loop of its own.
        off: The value that turns the setting off, and is therefore accepted everywhere.
    """
    return {"parse": parse, "groups": groups, "off": off}


@dataclass(frozen=True)
class VideoSettings:
    """The settings that the video reader needs."""

    backend: Backend
    sampling: Sampling
    timeout: float
    cache_dir: str | None
    cache_gb: float
    cache_format: CacheFormat
    max_lost_frames: float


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
        max_bad_rows: The run stops if more rows than this are unusable at one time. None means 1% of each split's rows.
        drop_last: Overrides the framework's `dataloader_drop_last`. None keeps the framework's value.
        save_every_epochs: Saves an extra checkpoint at each multiple of this many epochs. None saves no extra ones.
        keep_packing_tail: Whether LLaMA-Factory's pre-training packing keeps the tokens left over in each batch.
        tune_loader: Whether to choose the loader's number of workers and prefetch factor, if you did not set them.
        linear_patch_embedding: Whether to run a Conv3d patch embedding as a matrix product. None means on torch 2.9.
        timing: Whether to time steps, measure resource use and detect stalls.
        max_lost_frames: A row is bad if its video has lost more than this fraction of its frames, from 0 to 1.
        save_on_signal: Whether SIGTERM and SIGUSR1 make all ranks finish the step, save and stop.
        light_batches: Whether batches hold Qwen-VL pixels as uint8, which are converted to floats on the device.
        balance_steps: Whether to arrange each step's samples so that ranks and micro-batches get similar work. None
            turns this on for a dataset with media, if it does not change the gradient.
        video_archives: Glob patterns of zip, tar and tar.gz files. Media that is not on disk is looked for in them.
        fit_videos: Whether a row over the length limit keeps all its text, and gets fewer, then smaller, frames.
        video_archive_encoding: The text encoding of the file names in a zip that does not mark them as UTF-8.
        share_prefix: Whether the sequences of a batch that start with the same tokens and media compute that start
            once. None turns this on wherever it is exact.
        label_logits: Whether logits are computed only where there is a label, and a frozen tower keeps no graph. None
            turns this on wherever it is exact.
        group_by_video: Up to this many rows that start with the same video stay together, and share one forward pass.
            None keeps the framework's order.
        row_losses: Whether to record each row's loss, and to find the rows and data sets that hurt the run.
        given: The names of the settings that you set. This is not a setting: `Settings.load` fills it in.
    """

    video_backend: Backend | Literal["stock"] = field(default="auto", metadata=_rules(_backend, "video", off="stock"))
    video_sampling: Sampling = field(default="exact", metadata=_rules(_sampling, "video", "reader", off="exact"))
    video_timeout: float = field(default=120.0, metadata=_rules(_positive, "video"))
    video_cache_dir: str | None = field(default=None, metadata=_rules(_folder, "video", "reader"))
    video_cache_gb: float = field(default=50.0, metadata=_rules(_positive))
    video_cache_format: CacheFormat = field(default="raw", metadata=_rules(_cache_format))
    max_bad_rows: int | None = field(default=None, metadata=_rules(_count, "trainer"))
    drop_last: bool | None = field(default=None, metadata=_rules(parse_boolean, "trainer"))
    save_every_epochs: float | None = field(default=None, metadata=_rules(_positive, "trainer"))
    keep_packing_tail: bool = field(default=True, metadata=_rules(parse_boolean, off=False))
    tune_loader: bool = field(default=True, metadata=_rules(parse_boolean, "trainer", off=False))
    linear_patch_embedding: bool | None = field(default=None, metadata=_rules(parse_boolean))
    timing: bool = field(default=True, metadata=_rules(parse_boolean, "trainer", off=False))
    max_lost_frames: float = field(default=0.1, metadata=_rules(_fraction, "video", "reader"))
    save_on_signal: bool = field(default=False, metadata=_rules(parse_boolean, "trainer", off=False))
    light_batches: bool = field(default=True, metadata=_rules(parse_boolean, "trainer", "reader", off=False))
    balance_steps: bool | None = field(default=None, metadata=_rules(parse_boolean, "trainer", off=False))
    video_archives: tuple[str, ...] | None = field(default=None, metadata=_rules(_globs, "video", "reader"))
    fit_videos: bool = field(default=False, metadata=_rules(parse_boolean, "reader", off=False))
    video_archive_encoding: str = field(default="utf-8", metadata=_rules(_encoding))
    share_prefix: bool | None = field(default=None, metadata=_rules(parse_boolean, "trainer", off=False))
    label_logits: bool | None = field(default=None, metadata=_rules(parse_boolean, "trainer", off=False))
    group_by_video: int | None = field(default=None, metadata=_rules(_group_size, "trainer"))
    row_losses: bool = field(default=True, metadata=_rules(parse_boolean, "trainer", off=False))
    # A default that cannot apply is only reported. A setting in `given` that cannot apply is an error.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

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
            settings.refuse(_names_in("reader"), "video_backend: stock keeps the framework's own reader")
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
            if getattr(self, name) != _RULES[name]["off"] and name in self.given:
                raise SettingsError(f"The trainfeed setting {name} cannot apply, because {because}. Remove it.")


def _names_in(group: _Group) -> tuple[str, ...]:
    return tuple(name for name, rules in _RULES.items() if group in rules["groups"])


_RULES = {setting.name: setting.metadata for setting in dataclasses.fields(Settings) if setting.metadata}
VIDEO_SETTINGS, TRAINER_SETTINGS = _names_in("video"), _names_in("trainer")
READER_SETTINGS = tuple(name for name in _RULES if name.startswith("video_") or name == "max_lost_frames")


def _parse(name: str, written_as: str, value: object) -> Any:
    """Return the setting's value, or None for its default."""
    text = str(value).strip().lower()
    if name not in _RULES:
        nearest = _nearest(name.lower(), _RULES)
        if written_as != name:
            nearest = ENV_PREFIX + nearest.upper()
        raise SettingsError(
            f"Unknown trainfeed setting {written_as!r}. Did you mean {nearest}? The settings are {', '.join(_RULES)}."
        )
    if text in _UNSET:
        return None
    try:
        return _RULES[name]["parse"](value)
    except ValueError as error:
        raise SettingsError(f"The trainfeed setting {written_as} must be {error}; got {value!r}.") from None

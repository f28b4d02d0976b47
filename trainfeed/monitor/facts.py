"""Collects what stays the same through a run, for run.json: its process, versions, options and model.

Reports import this module, so it must not import torch.
"""

import importlib.util
import os
import platform
import re
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from trainfeed._version import __version__
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.packages import version_of

RUN_FILE = "run.json"
PACKAGES = (
    *("llamafactory", "ms-swift", "torch", "transformers", "accelerate", "datasets", "trl"),
    *("av", "torchcodec", "decord", "qwen-vl-utils"),
)
_VIDEO_VARIABLES = re.compile(r"(VIDEO_|IMAGE_|FPS)\w*|M(AX|IN)_PIXELS|NFRAMES|(MAX_)?NUM_FRAMES")
_SECRET = re.compile(r"token$|secret|passw|api_?key|webhook", re.IGNORECASE)
_MAX_OPTION = 500  # characters
_LINEAR_ATTENTION = ("qwen3_5", "qwen3_next")
_KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}
_PID_NAMESPACE = "/proc/self/ns/pid"
_CLOCK_SLACK_S = 60


@dataclass
class LoaderFacts:
    """The loader's number of workers, and its prefetch factor."""

    workers: int
    prefetch: int | None


@dataclass(frozen=True)
class VideoPatch:
    """The frames and tokens that one cell of a batch's `video_grid_thw` stands for."""

    frames: int
    merge: int  # this many cells squared make a token


@dataclass
class ModelFacts:
    """The facts about a model that affect its speed."""

    type: str | None
    device: str
    attention: str | None
    recomputation: str | None  # the kind of gradient checkpointing
    missing_kernels: list[str]
    slow_conv3d: bool = False
    video_patch: VideoPatch | None = None
    in_lockstep: bool = False  # the ranks synchronize in every micro-batch, and not only once per step


@dataclass
class RunInfo:
    """The description of a run that a training loop gives to the monitor."""

    framework: str
    plan: Record
    loader: LoaderFacts
    model: ModelFacts
    options: Record


def _place() -> str:
    """Return the host name and the pid namespace. A container can share its host's name, but not its pids."""
    namespace = os.readlink(_PID_NAMESPACE) if os.path.islink(_PID_NAMESPACE) else ""
    return f"{socket.gethostname()} {namespace}".strip()


def own_process() -> Record:
    """Return the identity of this process: where its pid is valid, the pid, and a time at which it ran.

    A report needs it to see whether a run that recorded no end is still running, or was killed.
    """
    return {"place": _place(), "pid": os.getpid(), "seen": round(time.time(), 1)}


def is_alive(process: Record) -> bool | None:
    """Return whether a process from `own_process` still runs, or None if that cannot be seen from here."""
    if process["place"] != _place():
        return None
    try:
        found = psutil.Process(process["pid"])
        is_the_same = found.create_time() <= process["seen"] + _CLOCK_SLACK_S  # pids are used again
        return is_the_same and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def versions() -> dict[str, str]:
    """Return the versions of Python, trainfeed and the installed `PACKAGES`."""
    installed = {name: version for name in PACKAGES if (version := version_of(name))}
    return {"trainfeed": __version__, "python": platform.python_version(), **installed}


def video_variables() -> dict[str, str]:
    """Return the environment variables that set the size and the number of video frames."""
    return {name: value for name, value in os.environ.items() if _VIDEO_VARIABLES.fullmatch(name)}


def options(*groups: Mapping[str, object]) -> Record:
    """Return the plain values among a framework's arguments, and the video variables. Credentials are left out."""
    merged: dict[str, object] = dict(video_variables())
    for group in groups:
        for name, value in group.items():
            merged[name] = getattr(value, "value", value)  # of an enum
    public = (name for name in merged if not name.startswith("_") and not _SECRET.search(name))
    return {name: merged[name] for name in public if _is_plain(merged[name])}


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return all(part is None or isinstance(part, str | int | float) for part in parts) and len(str(value)) < _MAX_OPTION


def missing_kernels(model_type: str) -> list[str]:
    """Return the kernel packages that this type of model needs for speed, and that are not installed."""
    needed = _KERNELS if model_type.startswith(_LINEAR_ATTENTION) else {}
    return [package for module, package in needed.items() if importlib.util.find_spec(module) is None]


def video_patch(config: object) -> VideoPatch | None:
    """Return the video patch size from a model's config, or None if the model gives its videos no grid."""
    vision = getattr(getattr(config, "thinker_config", config), "vision_config", None)
    frames, merge = getattr(vision, "temporal_patch_size", None), getattr(vision, "spatial_merge_size", None)
    return VideoPatch(frames, merge) if isinstance(frames, int) and isinstance(merge, int) else None


def of_model(model: object, device_type: str, has_slow_convolution: bool, in_lockstep: bool = False) -> ModelFacts:
    """Return the facts about a transformers model."""
    config = getattr(model, "config", None)
    model_type = str(getattr(config, "model_type", ""))
    return ModelFacts(
        type=model_type,
        device=device_type,
        attention=getattr(config, "_attn_implementation", None),
        recomputation="full" if getattr(model, "is_gradient_checkpointing", False) else None,
        missing_kernels=missing_kernels(model_type),
        slow_conv3d=device_type == "cuda" and has_slow_convolution,
        video_patch=video_patch(config),
        in_lockstep=in_lockstep,
    )

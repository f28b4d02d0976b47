"""What stays the same through a run: versions, options and the model's make."""

import importlib.util
import os
import platform
import re
from collections.abc import Mapping
from typing import Any

from trainfeed import __version__, patching

PACKAGES = (
    *("llamafactory", "ms-swift", "torch", "transformers", "accelerate", "datasets", "trl"),
    *("av", "torchcodec", "decord", "qwen-vl-utils"),
)
_VIDEO_VARIABLES = re.compile(r"(VIDEO_|IMAGE_|FPS)\w*|M(AX|IN)_PIXELS|NFRAMES")
_SECRET = re.compile(r"token$|secret|passw|api_?key|webhook", re.IGNORECASE)
_LINEAR_ATTENTION = ("qwen3_5", "qwen3_next")
_KERNELS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}


def versions() -> dict[str, str]:
    found = {name: version for name in PACKAGES if (version := patching.version_of(name))}
    return {"trainfeed": __version__, "python": platform.python_version(), **found}


def video_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _VIDEO_VARIABLES.fullmatch(name)}


def options(*groups: Mapping[str, Any]) -> dict[str, Any]:
    """The plain values among a framework's arguments, and the variables that size videos. No credentials."""
    merged: dict[str, Any] = video_variables()
    merged.update({name: getattr(value, "value", value) for group in groups for name, value in group.items()})

    def is_plain(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return all(part is None or isinstance(part, str | int | float) for part in parts) and len(str(value)) < 500

    return {
        name: value for name, value in merged.items() if is_plain(value) and name[0] != "_" and not _SECRET.search(name)
    }


def missing_kernels(model_type: str) -> list[str]:
    needed = _KERNELS if model_type.startswith(_LINEAR_ATTENTION) else {}
    return [package for module, package in needed.items() if importlib.util.find_spec(module) is None]


def of_model(model: Any, device: Any) -> dict[str, Any]:
    from trainfeed.libraries.patch_embedding import has_slow_convolution

    config = getattr(model, "config", None)
    model_type = str(getattr(config, "model_type", ""))
    return {
        "type": model_type,
        "device": device.type,
        "attention": getattr(config, "_attn_implementation", None),
        "recomputation": "full" if getattr(model, "is_gradient_checkpointing", False) else None,
        "slow_conv3d": device.type == "cuda" and has_slow_convolution(model),
        "missing_kernels": missing_kernels(model_type),
    }

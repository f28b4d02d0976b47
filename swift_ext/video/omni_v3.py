"""Gives the Qwen Omni models true frame times and all of a long audio in ms-swift 3, as version 4 does."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from swift_ext.modules import swift_module
from trainfeed.reading.hooks import qwen_utils
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original, Patches


def install(patches: Patches, load_audio: Callable[..., object]) -> None:
    """Patch librosa and the Omni processors, in version 3 only."""

    def patch(name: str, module: ModuleType) -> None:
        patches.wrap(getattr(module, name), "__call__", _set_true_rate)
        if name.startswith("Qwen3"):  # it takes audio of any length
            patches.register(getattr(module, f"{name}Kwargs")._defaults["audio_kwargs"], "truncation", False)

    if not swift_module("vision").__name__.startswith("swift.llm"):
        return
    # Its template calls librosa itself.
    patches.when_imported("librosa.core.audio", lambda module: patches.wrap_everywhere(module, "load", load_audio))
    for model, name in (("qwen2_5_omni", "Qwen2_5OmniProcessor"), ("qwen3_omni_moe", "Qwen3OmniMoeProcessor")):
        patches.when_imported(f"transformers.models.{model}.processing_{model}", functools.partial(patch, name))


def _set_true_rate(original: Original, processor: Any, /, *args: object, **kwargs: Any) -> object:
    """Set the time per grid from the real sampling rate, which the template does not give to the processor."""
    result = original(processor, *args, **kwargs)
    if kwargs.get("videos") and "fps" not in kwargs:
        of_lists = packages.module("qwen_omni_utils.v2_5.vision_process").FPS
        rates = [getattr(video, qwen_utils.SAMPLE_FPS, of_lists) for video in kwargs["videos"]]
        # A list, since the template would cast a tensor to bfloat16.
        result["video_second_per_grid"] = [processor.video_processor.temporal_patch_size / fps for fps in rates]
    return result

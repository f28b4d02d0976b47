"""What every process needs, whichever framework it belongs to."""

import functools

from trainfeed import patching
from trainfeed.libraries import hf_decoders, patchify, qwen_utils
from trainfeed.settings import Settings
from trainfeed.video.training import Locate


def install(settings: Settings, locate: Locate | None = None) -> None:
    """`locate` is how the framework finds the video that a row names."""
    if settings.video is None:
        return
    for package in ("qwen_vl_utils", "qwen_omni_utils"):
        patching.when_imported(package, functools.partial(qwen_utils.serve, locate))
    patching.when_imported("transformers.video_utils", hf_decoders.serve)
    for family, processor in patchify.PROCESSORS.items():
        module = f"transformers.models.{family}.video_processing_{family}"
        patching.when_imported(module, functools.partial(patchify.serve, processor))

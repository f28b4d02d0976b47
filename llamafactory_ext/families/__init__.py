"""Fixes what LLaMA-Factory gives to some model families. Each module fixes its own stock bug; read any of them."""

import functools

from llamafactory_ext.families import (
    internvl,
    kto,
    linear_attention,
    pack_positions,
    reward_models,
    several_videos,
    video_processors,
)
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Patches


def install(patches: Patches) -> None:
    """Apply the fixes of all modules but `omni`, which needs our reader: `video.segment_hooks` applies that one."""
    plugins = packages.module("llamafactory.data.mm_plugin")
    kto.install(patches)
    pack_positions.install(patches)
    reward_models.install(patches)
    for module in linear_attention.LAYERS:
        patches.when_imported(module, functools.partial(linear_attention.install, patches))
    patches.when_imported("transformers.video_processing_utils", functools.partial(video_processors.install, patches))
    patches.wrap(packages.require(plugins, "InternVLPlugin"), "get_mm_inputs", internvl.in_token_order)
    if hasattr(plugins, "GLM4VPlugin"):
        patches.wrap(plugins.GLM4VPlugin, "_get_mm_inputs", video_processors.glm4v_inputs)
    for name in several_videos.PLUGINS:
        if hasattr(plugins, name):
            patches.wrap(getattr(plugins, name), "process_messages", several_videos.expand_each)

"""Fixes for what LLaMA-Factory gives to each model family. Each module fixes one fault of stock."""

from llamafactory_ext.families import internvl, kto, several_videos
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Patches


def install(patches: Patches) -> None:
    plugins = packages.module("llamafactory.data.mm_plugin")
    kto.install(patches)
    patches.wrap(packages.require(plugins, "InternVLPlugin"), "get_mm_inputs", internvl.in_token_order)
    if hasattr(plugins, "Qwen3VLPlugin"):
        patches.wrap(plugins.Qwen3VLPlugin, "process_messages", several_videos.expand_each)

"""Gives each of a row's videos its own tokens.

The plugins of Qwen3-VL, GLM-4V and LLaVA-NeXT-Video give every video the first one's frame count. That of Qwen3-VL also
picks timestamps by turn, not by video.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import BasePlugin, MMProcessor

Messages = list[dict[str, str]]
PLUGINS = ("Qwen3VLPlugin", "GLM4VPlugin", "LlavaNextVideoPlugin")
_HIDDEN = "\0trainfeed video\0"  # stands for a video's tag while the plugin expands the other media


def expand_each(
    original: Original,
    plugin: "BasePlugin",
    /,
    messages: Messages,
    images: Sequence[object],
    videos: Sequence[object],
    audios: Sequence[object],
    processor: "MMProcessor",
) -> Messages:
    """Expand each video alone, as if in a first turn: the plugin gets that case right."""
    tag = packages.module("llamafactory.data.mm_plugin").VIDEO_PLACEHOLDER
    if not videos or (len(videos) == 1 and tag in messages[0]["content"]):
        return original(plugin, messages, images, videos, audios, processor)
    plugin._validate_input(processor, images, videos, audios)
    plugin._validate_messages(messages, images, videos, audios)
    alone = [{"role": "user", "content": tag}]
    expansions = (original(plugin, alone, [], [video], [], processor)[0]["content"] for video in videos)
    hidden = [{**message, "content": message["content"].replace(tag, _HIDDEN)} for message in messages]
    expanded: Messages = original(plugin, hidden, images, [], audios, processor)
    for message in expanded:
        first, *rest = message["content"].split(_HIDDEN)
        message["content"] = first + "".join(next(expansions) + text for text in rest)
    return expanded

"""The Qwen3-VL plugin gives every video the first one's frame count, and picks timestamps by turn, not by video."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import MMProcessor, Qwen3VLPlugin

Messages = list[dict[str, str]]


def expand_each(
    original: Original,
    plugin: "Qwen3VLPlugin",
    /,
    messages: Messages,
    images: Sequence[object],
    videos: Sequence[object],
    audios: Sequence[object],
    processor: "MMProcessor",
) -> Messages:
    """Have it expand each video alone, in a first turn, where it is right."""
    placeholder = packages.module("llamafactory.data.mm_plugin").VIDEO_PLACEHOLDER
    if not videos or (len(videos) == 1 and placeholder in messages[0]["content"]):
        return original(plugin, messages, images, videos, audios, processor)
    plugin._validate_input(processor, images, videos, audios)
    plugin._validate_messages(messages, images, videos, audios)
    alone = [{"role": "user", "content": placeholder}]
    expansions = (original(plugin, alone, [], [video], [], processor)[0]["content"] for video in videos)
    expanded = []
    for message in messages:
        first, *rest = message["content"].split(placeholder)
        expanded.append({**message, "content": first + "".join(next(expansions) + text for text in rest)})
    return original(plugin, expanded, images, [], audios, processor)

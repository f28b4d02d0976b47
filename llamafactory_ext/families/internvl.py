"""Puts InternVL's pixels in the order of their tokens. LLaMA-Factory puts all of a batch's images before its videos."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from trainfeed.rows.row_errors import TagError
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import InternVLPlugin

Media = Sequence[object]
_BEFORE_A_FRAME = re.compile(r"Frame\d+: <img>$")
_TOKENS_BEFORE = 24  # enough for that text, even at one token a character


def in_token_order(
    original: Original,
    plugin: "InternVLPlugin",
    /,
    images: Media,
    videos: Media,
    audios: Media,
    imglens: list[int],
    vidlens: list[int],
    audlens: list[int],
    batch_ids: list[list[int]],
    processor: Any,
) -> dict[str, torch.Tensor]:
    """Return the model inputs, with the tiles of images and frames in the order of their tokens."""
    rest = audlens, batch_ids, processor
    if not (images and videos):
        return original(plugin, images, videos, audios, imglens, vidlens, *rest)
    none = [0] * len(batch_ids)
    inputs = original(plugin, images, [], audios, imglens, none, *rest)
    frames = original(plugin, [], videos, audios, none, vidlens, *rest)
    tiles = {False: iter(inputs["pixel_values"]), True: iter(frames["pixel_values"])}
    rows = zip(batch_ids, imglens, vidlens, strict=True)
    order = [is_frame for row in rows for is_frame in _tiles_of(*row, processor)]
    return {**inputs, "pixel_values": torch.stack([next(tiles[is_frame]) for is_frame in order])}


def _tiles_of(ids: list[int], images: int, videos: int, processor: Any) -> Iterator[bool]:
    """Yield, for each tile that a row's tokens stand for, whether it is a video's frame."""
    tokenizer, start, found_images = processor.tokenizer, 0, 0
    context = tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
    for is_media, run in itertools.groupby(ids, context.__eq__):
        length = len(list(run))
        if is_media:
            before = tokenizer.decode(ids[max(start - _TOKENS_BEFORE, 0) : start])
            is_frame = bool(_BEFORE_A_FRAME.search(before) if images and videos else videos)
            found_images += not is_frame
            yield from [is_frame] * (length // processor.image_seq_length)
        start += length
    if found_images != images:
        raise TagError("its text has 'FrameN: ' before an <image> tag, which looks like its video (change that text)")

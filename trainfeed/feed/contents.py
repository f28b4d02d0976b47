"""What each sample of a batch weighs: its tokens, and its videos as the model gets them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainfeed.feed.fillers import Batch, Sample
from trainfeed.feed.probe import tokens_in
from trainfeed.reading.recording import Read
from trainfeed.rows.fitting import VideoShape
from trainfeed.rows.origins import Catalog
from trainfeed.rows.traces import Trace
from trainfeed.runtime.console import count

_GRIDS, _PIXELS = "video_grid_thw", "pixel_values_videos"
_PATCH_FRAMES, _COLOURS = 2, 3  # in every family that has such grids
_SHOWN_SAMPLES, _SHOWN_PARTS = 16, 8


@dataclass(frozen=True)
class Content:
    rows: list[Trace]
    tokens: int  # 0 where only the collator makes them
    videos: list[VideoShape]  # in the families that lay a video out as a grid
    images: int
    is_filler: bool

    def describe(self, catalog: Catalog) -> str:
        names = [
            f"a row starting {trace.excerpt!r}" if trace.row is None and trace.excerpt else catalog.name(trace.row)
            for trace in self.rows
        ]
        parts = [count(self.tokens, "token")] if self.tokens else []
        if self.videos:
            parts.append(_some(list(map(str, self.videos))))
        if self.images:
            parts.append(count(self.images, "image"))
        name = f"{_some(names)}, as a filler" if self.is_filler else _some(names)
        return f"{name}: {'; '.join(parts)}" if parts else name


def contents_of(
    samples: Sequence[Sample], rows: Sequence[list[Trace]], fillers: Collection[int], batch: Batch
) -> list[Content]:
    """`fillers` are places in `samples`. This only serves messages, so a sample of an unknown form is just named."""
    try:
        return _measured(samples, rows, fillers, batch)
    except Exception:
        return [Content(traces, 0, [], 0, at in fillers) for at, traces in enumerate(rows)]


def _measured(
    samples: Sequence[Sample], rows: Sequence[list[Trace]], fillers: Collection[int], batch: Batch
) -> list[Content]:
    is_left_out = 0 < len(fillers) < len(samples) and len(batch.get("input_ids", samples)) < len(samples)
    collated = iter(_videos_in(batch))
    contents = []
    for at, (sample, traces) in enumerate(zip(samples, rows, strict=True)):
        if is_left_out and at in fillers:
            continue
        members = sample if isinstance(sample, list) else [sample]
        videos = [shape for member in members for shape in _videos_of(member, collated)]
        contents.append(Content(traces, tokens_in(members), videos, sum(map(_images_of, members)), at in fillers))
    return contents


def _videos_of(sample: Sample, collated: Iterator[VideoShape]) -> list[VideoShape]:
    """ms-swift's samples hold their pixels. LLaMA-Factory's hold names, which its collator reads in order."""
    return _videos_in(sample) or list(itertools.islice(collated, len(sample.get("videos") or ())))


def _videos_in(encoded: Mapping[str, Batch]) -> list[VideoShape]:
    """Of a pair, the first half's."""
    name = next((name for name in encoded if name.endswith(_GRIDS)), None)
    if name is None:
        return []
    patch_values = encoded[name.removesuffix(_GRIDS) + _PIXELS].shape[-1]
    side = math.isqrt(patch_values // (_PATCH_FRAMES * _COLOURS))
    grids = encoded[name].tolist()
    return [VideoShape(steps * _PATCH_FRAMES, rows * side, columns * side) for steps, rows, columns in grids]


def _images_of(sample: Sample) -> int:
    lists = (value for name, value in sample.items() if name == "images" or name.endswith("image_grid_thw"))
    return max((len(value) for value in lists if value is not None), default=0)


def _some(texts: list[str]) -> str:
    more = f" and {len(texts) - _SHOWN_PARTS:,} more" if len(texts) > _SHOWN_PARTS else ""
    return ", ".join(texts[:_SHOWN_PARTS]) + more


def describe(contents: Sequence[Content], reads: Sequence[Read], catalog: Catalog) -> list[str]:
    """A line a sample, the longest first. In a family without grids, the reader says what it gave."""
    falling = sorted(contents, key=lambda content: -content.tokens)
    lines = [content.describe(catalog) for content in falling[:_SHOWN_SAMPLES]]
    if len(falling) > _SHOWN_SAMPLES:
        lines.append(f"and {count(len(falling) - _SHOWN_SAMPLES, 'more sample')}, none of them longer")
    if not any(content.videos for content in contents):
        videos = (
            f"video {read.video!r}: {count(read.frames, 'frame')}, from a picture of {read.width}x{read.height}"
            for read in reads
        )
        lines += list(dict.fromkeys(videos))[:_SHOWN_SAMPLES]
    return lines

"""Defines the metadata that a worker sends with each batch: its rows, events, tokens and video sizes."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from trainfeed.balance.lengths import tokens_in
from trainfeed.grouping.weights import Origin
from trainfeed.loader.fillers import IGNORED, Batch, Sample
from trainfeed.reading.recording import Read
from trainfeed.rows.events import RowEvent
from trainfeed.rows.fit_videos import VideoShape
from trainfeed.rows.row_ids import RowCatalog, RowExcerpt
from trainfeed.runtime.console import count

_GRIDS, _PIXELS = "video_grid_thw", "pixel_values_videos"
_LABELS = ("labels", "chosen_labels", "rejected_labels")
_PATCH_FRAMES, _COLOURS = 2, 3  # in every family that has such grids
_SHOWN_SAMPLES, _SHOWN_PARTS = 16, 8


@dataclass(frozen=True)
class SampleStats:
    """The size of one sample: its tokens, and its videos as the model gets them."""

    rows: list[RowExcerpt]
    tokens: int  # 0 where only the collator makes them
    videos: list[VideoShape]  # in the families that lay a video out as a grid
    images: int
    is_filler: bool
    # The tokens that carry loss: one array for each row, or else one for each sequence of the sample.
    labels: list[NDArray[np.int32]] = field(default_factory=list, compare=False, repr=False)

    def describe(self, catalog: RowCatalog) -> str:
        """Return one line with the sample's rows and size."""
        names = [
            f"a row starting {one.excerpt!r}" if one.row is None and one.excerpt else catalog.name(one.row)
            for one in self.rows
        ]
        parts = [count(self.tokens, "token")] if self.tokens else []
        if self.videos:
            parts.append(_some(list(map(str, self.videos))))
        if self.images:
            parts.append(count(self.images, "image"))
        name = f"{_some(names)}, as a filler" if self.is_filler else _some(names)
        return f"{name}: {'; '.join(parts)}" if parts else name


def contents_of(
    samples: Sequence[Sample], rows: Sequence[list[RowExcerpt]], fillers: Collection[int], batch: Batch
) -> list[SampleStats]:
    """Return each sample's size, or only its rows if its form is unknown. `fillers` are positions in `samples`."""
    try:
        is_left_out = 0 < len(fillers) < len(samples) and len(batch.get("input_ids", samples)) < len(samples)
        collated = iter(_videos_in(batch))
        contents: list[SampleStats] = []
        for at, (sample, excerpts) in enumerate(zip(samples, rows, strict=True)):
            if is_left_out and at in fillers:
                continue
            members = sample if isinstance(sample, list) else [sample]
            videos = [shape for member in members for shape in _videos_of(member, collated)]
            images = sum(map(_images_of, members))
            labels = [ids for member in members for ids in _labels_of(member, len(excerpts) // len(members))]
            if not labels and at not in fillers and len(batch.get("labels", ())) >= len(samples) - len(fillers):
                labels = _labels_of({"labels": batch["labels"][len(contents)]}, 1)  # the collator has made them
            contents.append(SampleStats(excerpts, tokens_in(members), videos, images, at in fillers, labels))
    except Exception:  # the sizes are only for monitoring, so they must not end a run
        return [SampleStats(excerpts, 0, [], 0, at in fillers) for at, excerpts in enumerate(rows)]
    return contents


def _labels_of(sample: Sample, rows: int) -> list[NDArray[np.int32]]:
    """Return the labelled tokens of each of a sample's sequences. A pack's positions say where its `rows` start."""
    found = []
    is_kto = "label" in sample and "chosen_labels" in sample  # its rejected answer is another row's, for the KL term
    for name in (name for name in _LABELS[: 2 if is_kto else None] if sample.get(name) is not None):
        labels = np.asarray(sample[name]).astype(np.int32).ravel()
        if np.ndim(sample[name]):  # nothing predicts the first token. A classifier has one label, and no sequence
            labels[:1] = IGNORED
        positions = sample["position_ids"] if rows > 1 and _has_positions(sample) else []
        starts = np.flatnonzero(np.equal(positions, 0))[1:rows]
        found += [part[part != IGNORED] for part in np.split(labels, starts)]
    return found


def _videos_of(sample: Sample, collated: Iterator[VideoShape]) -> list[VideoShape]:
    """Return a sample's video shapes. ms-swift's hold pixels; LLaMA-Factory's hold names, which are read in order."""
    return _videos_in(sample) or list(itertools.islice(collated, len(sample.get("videos") or ())))


def _videos_in(encoded: Mapping[str, Batch]) -> list[VideoShape]:
    """Return the shapes of the videos in an encoded sample or batch. For a preference pair, use its first half."""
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


def describe(contents: Sequence[SampleStats], reads: Sequence[Read], catalog: RowCatalog) -> list[str]:
    """Return a line for each sample, the longest first. For a model family without grids, add what the reader gave."""
    longest_first = sorted(contents, key=lambda content: -content.tokens)
    lines = [content.describe(catalog) for content in longest_first[:_SHOWN_SAMPLES]]
    if len(longest_first) > _SHOWN_SAMPLES:
        lines.append(f"and {count(len(longest_first) - _SHOWN_SAMPLES, 'more sample')}, none of them longer")
    if not any(content.videos for content in contents):
        videos = (
            f"video {read.video!r}: {count(read.frames, 'frame')}, from a picture of {read.width}x{read.height}"
            for read in reads
        )
        lines += list(dict.fromkeys(videos))[:_SHOWN_SAMPLES]
    return lines


_VIDEOS = re.compile("^videos?$|pixel_values_videos$")
_GRPO_MASKS = {"prompt_ids": "prompt_mask", "completion_ids": "completion_mask"}  # in TRL's batches


@dataclass
class BatchMetadata:
    """All that a worker tells the main process about one batch."""

    samples: int = 0  # trained for the first time this epoch
    rows: list[int | None] = field(default_factory=list)  # the ids in those samples; None for a row that has none
    indices: list[int] = field(default_factory=list)  # the samples that were due in this batch, usable or not
    repeats: int = 0
    is_short: bool = False  # it lacks samples that the other ranks' batches have, since no repeat took their place
    real_slots: list[bool] = field(default_factory=list)  # for each slot, whether it holds its own usable sample
    fillers: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    most_labels: int | None = None  # in one sequence, if they were counted on the host
    video_grids: list[list[int]] = field(default_factory=list)  # the batch's `video_grid_thw`, in models that have it
    computed_part: float = 1.0  # of `padded_tokens`, once `share_prefix` has left out the repeats and the padding
    computed_grids: list[list[int]] | None = None  # and then those of `video_grids` that it has kept
    videos: int = 0  # in the rows that carry loss, whatever the template and the collator made of them
    images: int = 0  # the same
    build_s: float = 0.0
    zero_loss: bool = False  # nothing in it may carry loss
    events: list[RowEvent] = field(default_factory=list)
    recovered: list[int] = field(default_factory=list)  # rows that had failed before
    reads: list[Read] = field(default_factory=list)
    ends_pass: bool = False  # of a stream
    contents: list[SampleStats] = field(default_factory=list)  # for `row_losses`, and for an out-of-memory error
    generated_rows: list[int | None] = field(default_factory=list)  # of this rank's part of a round; None for a filler
    origins: list[Origin] = field(default_factory=list)  # of each slot, if this is a `MergedBatch`
    saved_batches: int = 0  # see `MergedBatch`

    @property
    def computed_tokens(self) -> int:
        """The tokens that go through the model's layers."""
        return round(self.padded_tokens * self.computed_part)

    def add_events(self, other: "BatchMetadata") -> None:
        """Add the row events and video reads of `other`."""
        self.events += other.events
        self.reads += other.reads

    def count_tokens(self, batch: Batch, samples: Sequence[Sample] = ()) -> None:
        """Count a batch's tokens. Its `samples` show the padding inside packs, which the attention mask may not."""
        if not isinstance(batch, Mapping):
            return
        for name, ids in batch.items():
            if (str(name).endswith("input_ids") or name in _GRPO_MASKS) and torch.is_tensor(ids):
                mask: torch.Tensor = batch.get(_GRPO_MASKS.get(name, name.removesuffix("input_ids") + "attention_mask"))
                has_mask = torch.is_tensor(mask) and mask.shape == ids.shape
                self.tokens += int(torch.count_nonzero(mask)) if has_mask else ids.numel()
                self.padded_tokens += ids.numel()
        if unpadded := [_unpadded_length(sample) for sample in samples if _has_positions(sample)]:
            self.tokens = min(self.tokens, sum(unpadded))
        grids: torch.Tensor = batch.get("video_grid_thw")
        if torch.is_tensor(grids) and grids.shape[-1:] == (3,):
            self.video_grids = grids.reshape(-1, 3).tolist()

    def count_labels(self, batch: Batch) -> None:
        """Find the most labels in one sequence, so that `label_logits` need not ask the device."""
        named = batch.items() if isinstance(batch, Mapping) else ()
        found = [value for name, value in named if str(name).endswith("labels") and torch.is_tensor(value)]
        counts = [int(labels[:, 1:].ne(IGNORED).sum(dim=1).max()) for labels in found if labels.dim() == 2]
        self.most_labels = max(counts, default=None)

    def trace_origins(self, batches: list[int], batch: Batch) -> None:
        """Record each slot's micro-batch, and the labels of its row in the collated batch, which has no fillers."""
        labels: torch.Tensor = batch.get("labels") if isinstance(batch, Mapping) else None
        has_rows = torch.is_tensor(labels) and labels.dim() == 2
        counts = iter(labels[:, 1:].ne(IGNORED).sum(dim=1).tolist() if has_rows else ())
        slots = zip(batches, self.real_slots, strict=True)
        self.origins = [Origin(number, is_real, next(counts, 0) if is_real else 0) for number, is_real in slots]

    def count_media(self, samples: Sequence[Sample]) -> None:
        """Count the videos and images that samples name. Encoded pixels count as one video."""
        for sample in samples:
            if isinstance(sample, list):
                self.count_media(sample)
            elif isinstance(sample, Mapping):
                self.videos += sum(_how_many(sample[name]) for name in sample if _VIDEOS.search(str(name)))
                self.images += sum(_how_many(sample.get(name)) for name in ("image", "images"))

    @classmethod
    def of_foreign(cls, batch: Batch) -> "BatchMetadata":
        """Return the metadata of a batch that our collator did not make."""
        from transformers.trainer_pt_utils import find_batch_size

        samples = len(batch) if isinstance(batch, list) else find_batch_size(batch) or 0
        metadata = cls(samples=samples, rows=[None] * samples)
        metadata.count_tokens(batch)
        metadata.count_media([batch])
        labels: torch.Tensor = batch.get("labels") if isinstance(batch, Mapping) else None
        metadata.zero_loss = torch.is_tensor(labels) and labels.dim() == 2 and not labels.ne(IGNORED).any()
        return metadata


def _how_many(media: object) -> int:
    return len(media) if isinstance(media, list) else int(bool(media) if isinstance(media, str) else media is not None)


def _has_positions(sample: Sample) -> bool:
    return isinstance(sample, Mapping) and isinstance(sample.get("position_ids"), list) and "input_ids" in sample


def _unpadded_length(pack: Sample) -> int:
    """Return a pack's length without its padding, which comes last and has position 0."""
    padding = next((at for at, position in enumerate(reversed(pack["position_ids"])) if position != 0), 0)
    return len(pack["input_ids"]) - padding

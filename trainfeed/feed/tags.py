"""The tag: all that a worker tells the main process, sent along with each batch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trainfeed.feed.contents import Content
from trainfeed.feed.fillers import IGNORED, Batch, Sample
from trainfeed.reading.recording import Read
from trainfeed.rows.notes import Note

_VIDEOS = re.compile("^videos?$|pixel_values_videos$")
_GRPO_MASKS = {"prompt_ids": "prompt_mask", "completion_ids": "completion_mask"}  # in TRL's batches


@dataclass
class Tag:
    samples: int = 0  # trained for the first time this epoch
    rows: list[int | None] = field(default_factory=list)  # the ids in those samples; None for a row that has none
    indices: list[int] = field(default_factory=list)  # the samples whose turn it was, usable or not
    repeats: int = 0
    is_short: bool = False  # it lacks samples that the other ranks' batches have, since no repeat took their place
    real_slots: list[bool] = field(default_factory=list)  # for each slot, whether it holds its own usable sample
    fillers: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    video_grids: list[list[int]] = field(default_factory=list)  # the batch's `video_grid_thw`, in models that have it
    videos: int = 0  # in the rows that carry loss, whatever the template and the collator made of them
    images: int = 0  # the same
    build_s: float = 0.0
    weightless: bool = False  # nothing in it may carry loss
    notes: list[Note] = field(default_factory=list)
    recovered: list[int] = field(default_factory=list)  # rows that had failed before
    reads: list[Read] = field(default_factory=list)
    ends_pass: bool = False  # of a stream
    contents: list[Content] = field(default_factory=list)  # for the message, should the batch not fit in memory

    def add_news(self, other: "Tag") -> None:
        self.notes += other.notes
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

    def count_media(self, samples: Sequence[Sample]) -> None:
        """Count the videos and images that samples name. Encoded pixels count as one video."""
        for sample in samples:
            if isinstance(sample, list):
                self.count_media(sample)
            elif isinstance(sample, Mapping):
                self.videos += sum(_how_many(sample[name]) for name in sample if _VIDEOS.search(str(name)))
                self.images += sum(_how_many(sample.get(name)) for name in ("image", "images"))

    @classmethod
    def of_foreign(cls, batch: Batch) -> "Tag":
        """For a batch that our builder did not make."""
        from transformers.trainer_pt_utils import find_batch_size

        samples = len(batch) if isinstance(batch, list) else find_batch_size(batch) or 0
        tag = cls(samples=samples, rows=[None] * samples)
        tag.count_tokens(batch)
        tag.count_media([batch])
        labels: torch.Tensor = batch.get("labels") if isinstance(batch, Mapping) else None
        tag.weightless = torch.is_tensor(labels) and labels.dim() == 2 and not labels.ne(IGNORED).any()
        return tag


def _how_many(media: object) -> int:
    return len(media) if isinstance(media, list) else int(bool(media) if isinstance(media, str) else media is not None)


def _has_positions(sample: Sample) -> bool:
    return isinstance(sample, Mapping) and isinstance(sample.get("position_ids"), list) and "input_ids" in sample


def _unpadded_length(pack: Sample) -> int:
    """A pack's padding comes last, and has position 0."""
    padding = next((at for at, position in enumerate(reversed(pack["position_ids"])) if position != 0), 0)
    return len(pack["input_ids"]) - padding

"""Defines one line of steps.jsonl, and counts the videos and tokens that go in it. The manual explains the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from trainfeed.monitor.facts import VideoPatch
from trainfeed.runtime.json_files import Record

if TYPE_CHECKING:  # reports import this module, and must work without torch
    from trainfeed.loader.metadata import BatchMetadata

_LISTED_RANKS = 64
ROLLOUT_PARTS = ("reading_s", "generation_s", "rewards_s", "prepare_s", "update_s")


class _Videos(NamedTuple):
    """The video counts of one rank in one step."""

    number: float = 0
    frames: float = 0
    tokens: float = 0
    least_frames: float = 0
    least_tokens: float = 0
    most_frames: float = 0
    most_tokens: float = 0


class LoadCounter:
    """Counts a rank's videos and tokens. The result has the same length on every rank, so one all-gather carries it."""

    def __init__(self, micro_batches: int, patch: VideoPatch | None) -> None:
        """Count up to `micro_batches` batches in a step. Give 0 if there are no other ranks to compare with."""
        self._micro_batches, self._patch = micro_batches, patch

    def count(self, metadata: list["BatchMetadata"]) -> list[float]:
        """Return what the model computed in a step: its videos, all its tokens, and the tokens of each micro-batch."""
        tokens = [batch.computed_tokens for batch in metadata]
        by_batch = [*tokens, *[0] * self._micro_batches][: self._micro_batches]
        return [*self._videos(metadata), sum(tokens), *by_batch]

    def _videos(self, metadata: list["BatchMetadata"]) -> _Videos:
        grids = [grid for batch in metadata for grid in batch.computed_grids or batch.video_grids]
        if not grids or self._patch is None:
            return _Videos()
        frames = [times * self._patch.frames for times, _, _ in grids]
        tokens = [times * rows * columns // self._patch.merge**2 for times, rows, columns in grids]
        return _Videos(len(grids), sum(frames), sum(tokens), min(frames), min(tokens), max(frames), max(tokens))


@dataclass
class StepLine:
    """The measurements of one optimizer step."""

    step: int
    epoch: float | None
    compute_s: float
    data_wait_s: float
    data_wait_mean_s: float
    slowest_rank: int
    build_s: float
    samples: int
    tokens: int
    padded_tokens: int
    forward_s: float
    backward_s: float
    optimizer_s: float
    vision_forward_s: float | None = None
    computed_tokens: int | None = None  # if `share_prefix` has made them fewer than `padded_tokens`
    # With a trainer that generates. Together they are data_wait_s and compute_s.
    reading_s: float | None = None
    generation_s: float | None = None
    rewards_s: float | None = None
    prepare_s: float | None = None
    update_s: float | None = None
    # With videos, as the model gets them.
    videos: int | None = None
    video_frames: int | None = None
    video_tokens: int | None = None
    least_video_frames: int | None = None
    least_video_tokens: int | None = None
    most_video_frames: int | None = None
    most_video_tokens: int | None = None
    # With several ranks.
    uneven_ranks: float | None = None
    uneven_passes: float | None = None
    rank_wait_s: list[float] | None = None
    forward_max_s: float | None = None
    forward_mean_s: float | None = None
    rank_forward_s: list[float] | None = None
    slowest_forward_rank: int | None = None
    # Once logging, evaluation and saving are over.
    other_s: float = 0.0
    wall_s: float = 0.0
    samples_per_s: float = 0.0
    tokens_per_s: float = 0.0
    padding_share: float = 0.0
    time: float = 0.0
    first: bool | None = None
    eval_s: float | None = None
    save_s: float | None = None

    def set_forwards(self, by_rank: Sequence[float]) -> None:
        """Set the fields that compare the ranks' forward times, if there are several ranks."""
        if len(by_rank) > 1:
            self.forward_max_s = max(by_rank)
            self.forward_mean_s = fmean(by_rank)
            self.rank_forward_s = listed(by_rank)
            self.slowest_forward_rank = slowest(by_rank)

    def set_rollout(self, spans: Mapping[str, float]) -> None:
        """Take what came before the forward passes out of `backward_s`. `spans` has the seconds by name."""
        rollout_s, reading_s = spans["rollout"], spans.get("reading", 0.0)
        self.reading_s = self.data_wait_s + reading_s
        self.generation_s, self.rewards_s = spans.get("generation", 0.0), spans.get("rewards", 0.0)
        self.prepare_s = max(rollout_s - reading_s - self.generation_s - self.rewards_s, 0.0)
        self.backward_s = max(self.backward_s - rollout_s, 0.0)
        self.update_s = max(self.compute_s - rollout_s, 0.0)

    def set_loads(self, counts: Sequence[Sequence[float]]) -> None:
        """Set the video and token fields. `counts` has, for each value of `LoadCounter.count`, a list by rank."""
        size = len(_Videos._fields)
        if any(counts[0]):
            self._set_videos([_Videos(*own) for own in zip(*counts[:size], strict=True) if own[0]])
        computed, *by_batch = counts[size:]
        if 0 < sum(computed) < self.padded_tokens:
            self.computed_tokens = round(sum(computed))
        # Of the ranks that hold the same batches, only one has counted them.
        ranks = [micro_batches for micro_batches in zip(*by_batch, strict=True) if any(micro_batches)]
        if len(ranks) > 1:
            mean = sum(map(sum, ranks)) / len(ranks)
            self.uneven_ranks = 1 - mean / max(map(sum, ranks))
            self.uneven_passes = 1 - mean / sum(map(max, by_batch))

    def _set_videos(self, ranks: list[_Videos]) -> None:
        self.videos = round(sum(rank.number for rank in ranks))
        self.video_frames = round(sum(rank.frames for rank in ranks))
        self.video_tokens = round(sum(rank.tokens for rank in ranks))
        self.least_video_frames = round(min(rank.least_frames for rank in ranks))
        self.least_video_tokens = round(min(rank.least_tokens for rank in ranks))
        self.most_video_frames = round(max(rank.most_frames for rank in ranks))
        self.most_video_tokens = round(max(rank.most_tokens for rank in ranks))

    def set_wall(self, wall_s: float) -> None:
        """Set the step's wall time, and the fields that follow from it."""
        self.wall_s = wall_s
        self.other_s = wall_s - self.data_wait_s - self.compute_s
        if wall_s > 0:
            self.samples_per_s = self.samples / wall_s
            self.tokens_per_s = self.tokens / wall_s
        if self.padded_tokens:
            self.padding_share = 1 - self.tokens / self.padded_tokens

    def as_record(self) -> Record:
        """Return the line as it is stored. A field that is None is left out, except `epoch`."""
        record: Record = {}
        for name, value in vars(self).items():
            if isinstance(value, float):
                record[name] = round(value, 6)
            elif value is not None or name == "epoch":
                record[name] = value
        return record


def slowest(by_rank: Sequence[float]) -> int:
    """Return the rank with the longest time."""
    return by_rank.index(max(by_rank))


def listed(by_rank: Sequence[float]) -> list[float] | None:
    """Return each rank's time, rounded. Return None for one rank, and for too many to list in every line."""
    return [round(seconds, 4) for seconds in by_rank] if 1 < len(by_rank) <= _LISTED_RANKS else None

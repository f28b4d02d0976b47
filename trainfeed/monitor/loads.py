"""Counts what a step's batches hold: their videos as the model gets them, and how evenly ranks share the tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.facts import VideoPatch
from trainfeed.monitor.step_line import StepLine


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

    def count(self, metadata: list[BatchMetadata]) -> list[float]:
        """Return the step's video counts, followed by the padded tokens of each micro-batch."""
        tokens = [batch.padded_tokens for batch in metadata[: self._micro_batches]]
        return [*self._videos(metadata), *tokens, *[0] * (self._micro_batches - len(tokens))]

    def _videos(self, metadata: list[BatchMetadata]) -> _Videos:
        grids = [grid for batch in metadata for grid in batch.video_grids]
        if not grids or self._patch is None:
            return _Videos()
        frames = [times * self._patch.frames for times, _, _ in grids]
        tokens = [times * rows * columns // self._patch.merge**2 for times, rows, columns in grids]
        return _Videos(len(grids), sum(frames), sum(tokens), min(frames), min(tokens), max(frames), max(tokens))


def add_to_line(line: StepLine, counts: Sequence[Sequence[float]]) -> None:
    """Add the counts to a step's line. `counts` has, for each value of `LoadCounter.count`, a list by rank."""
    size = len(_Videos._fields)
    if any(counts[0]):
        _add_videos(line, [_Videos(*own) for own in zip(*counts[:size], strict=True) if own[0]])
    # Of the ranks that hold the same batches, only one has counted them.
    ranks = [micro_batches for micro_batches in zip(*counts[size:], strict=True) if any(micro_batches)]
    if len(ranks) > 1:
        mean = sum(map(sum, ranks)) / len(ranks)
        line.uneven_ranks = 1 - mean / max(map(sum, ranks))
        line.uneven_passes = 1 - mean / sum(map(max, counts[size:]))


def _add_videos(line: StepLine, ranks: list[_Videos]) -> None:
    line.videos = round(sum(rank.number for rank in ranks))
    line.video_frames = round(sum(rank.frames for rank in ranks))
    line.video_tokens = round(sum(rank.tokens for rank in ranks))
    line.least_video_frames = round(min(rank.least_frames for rank in ranks))
    line.least_video_tokens = round(min(rank.least_tokens for rank in ranks))
    line.most_video_frames = round(max(rank.most_frames for rank in ranks))
    line.most_video_tokens = round(max(rank.most_tokens for rank in ranks))

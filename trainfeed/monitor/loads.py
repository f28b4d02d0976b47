"""What a step's batches hold: their videos as the model gets them, and how evenly the ranks share their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.facts import VideoPatch
from trainfeed.monitor.step_line import StepLine


class _Videos(NamedTuple):
    """One rank's, in one step."""

    number: float = 0
    frames: float = 0
    tokens: float = 0
    least_frames: float = 0
    least_tokens: float = 0
    most_frames: float = 0
    most_tokens: float = 0


class Scale:
    """Weighs a rank's batches. The result has the same length on every rank, so that one exchange can carry it."""

    def __init__(self, passes: int, patch: VideoPatch | None) -> None:
        """`passes` is the most batches that a rank has in a step, or 0 where there are no ranks to compare."""
        self._passes, self._patch = passes, patch

    def weigh(self, tags: list[BatchMetadata]) -> list[float]:
        tokens = [tag.padded_tokens for tag in tags[: self._passes]]
        return [*self._videos(tags), *tokens, *[0] * (self._passes - len(tokens))]

    def _videos(self, tags: list[BatchMetadata]) -> _Videos:
        grids = [grid for tag in tags for grid in tag.video_grids]
        if not grids or self._patch is None:
            return _Videos()
        frames = [times * self._patch.frames for times, _, _ in grids]
        tokens = [times * rows * columns // self._patch.merge**2 for times, rows, columns in grids]
        return _Videos(len(grids), sum(frames), sum(tokens), min(frames), min(tokens), max(frames), max(tokens))


def enter(line: StepLine, weights: Sequence[Sequence[float]]) -> None:
    """`weights` has a list for each of the numbers that `Scale.weigh` gives, with its value on every rank."""
    size = len(_Videos._fields)
    if any(weights[0]):
        _enter_videos(line, [_Videos(*own) for own in zip(*weights[:size], strict=True) if own[0]])
    # Of the ranks that hold the same batches, only one has weighed them.
    ranks = [passes for passes in zip(*weights[size:], strict=True) if any(passes)]
    if len(ranks) > 1:
        mean = sum(map(sum, ranks)) / len(ranks)
        line.uneven_ranks = 1 - mean / max(map(sum, ranks))
        line.uneven_passes = 1 - mean / sum(map(max, weights[size:]))


def _enter_videos(line: StepLine, ranks: list[_Videos]) -> None:
    line.videos = round(sum(rank.number for rank in ranks))
    line.video_frames = round(sum(rank.frames for rank in ranks))
    line.video_tokens = round(sum(rank.tokens for rank in ranks))
    line.least_video_frames = round(min(rank.least_frames for rank in ranks))
    line.least_video_tokens = round(min(rank.least_tokens for rank in ranks))
    line.most_video_frames = round(max(rank.most_frames for rank in ranks))
    line.most_video_tokens = round(max(rank.most_tokens for rank in ranks))

"""Implements `fit_videos`: finds the frame counts and sizes that bring a row under the length limit.

The framework does all the counting, so this holds for whatever a template puts around a video.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainfeed.rows.row_errors import CannotFitError
from trainfeed.runtime.console import count

# Frames are made smaller before their number goes below this. Qwen-VL joins frames in pairs, so it gets four pairs.
ENOUGH_FRAMES = 8
LEAST_CELLS = 4  # along a frame's longer side
_INTERPOLATED_GUESSES = 4


class VideoShape(NamedTuple):
    """Holds the frame count and frame size of a video as the model gets it."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{count(self.frames, 'frame')} of {self.width}x{self.height}"


Fits = tuple[VideoShape | None, ...]  # for each of a row's videos. None leaves it to the framework


@dataclass(frozen=True)
class Cell:
    """Describes the block of frames and pixels that one video token covers."""

    frames: int
    side: int  # in pixels


@dataclass(frozen=True)
class Limit:
    """Holds the length limit in tokens, and the name of the setting that gives it."""

    setting: str  # the framework's name for it
    tokens: int

    def passed_by(self, tokens: int) -> str:
        """Describe a length that is over the limit, for a message."""
        return f"{tokens:,} tokens, and {self.setting} is {self.tokens:,}"


def fits_for(
    shapes: Sequence[VideoShape], tokens: int, cell: Cell, limit: Limit, tokens_with: Callable[[Fits], int]
) -> Fits:
    """Return the largest video shapes that bring a row of `tokens` tokens under the limit, or raise CannotFitError.

    All videos of the row share one cap on frames and one on size, so the longest and the largest shrink first.
    """
    known: dict[Fits, int] = {(None,) * len(shapes): tokens}

    def capped(steps: int, cells: int) -> Fits:
        smaller = [_capped(shape, steps * cell.frames, cells, cell.side) for shape in shapes]
        return tuple(None if new == old else new for new, old in zip(smaller, shapes, strict=True))

    def tokens_at(steps: int, cells: int) -> int:
        fits = capped(steps, cells)
        if fits not in known:
            known[fits] = tokens_with(fits)
        return known[fits]

    most_steps = max(-(-shape.frames // cell.frames) for shape in shapes)
    most_cells = max(max(shape.height, shape.width) // cell.side for shape in shapes)
    enough_steps, least_cells = min(max(ENOUGH_FRAMES // cell.frames, 1), most_steps), min(LEAST_CELLS, most_cells)
    if tokens_at(enough_steps, most_cells) <= limit.tokens:
        least_steps, cells = enough_steps, most_cells
    elif tokens_at(enough_steps, least_cells) <= limit.tokens:
        least_steps = enough_steps
        cells = _largest(least_cells, most_cells - 1, lambda cells: tokens_at(enough_steps, cells), limit.tokens)
    elif tokens_at(1, least_cells) <= limit.tokens:
        least_steps, cells = 1, least_cells
    else:
        least = " and ".join(str(fit or shape) for fit, shape in zip(capped(1, least_cells), shapes, strict=True))
        raise CannotFitError(
            f"with only {least} it still has {limit.passed_by(tokens_at(1, least_cells))}. "
            "Raise it, or shorten the row's text"
        )
    # Sizes change in large steps. Any tokens that are left under the limit are used for more frames.
    return capped(_largest(least_steps, most_steps, lambda steps: tokens_at(steps, cells), limit.tokens), cells)


def _capped(shape: VideoShape, frames: int, cells: int, side: int) -> VideoShape:
    scale = cells * side / max(shape.height, shape.width)
    if scale >= 1:
        return VideoShape(min(shape.frames, frames), shape.height, shape.width)
    height, width = (max(round(length * scale / side), 1) * side for length in (shape.height, shape.width))
    return VideoShape(min(shape.frames, frames), height, width)


def _largest(low: int, high: int, tokens_at: Callable[[int], int], limit: int) -> int:
    """Return the largest number up to `high` whose tokens are within the limit. `low` must be within it.

    Each try encodes the row. Tokens grow almost linearly, so interpolation takes fewer tries than bisection.
    """
    before, last = (0, 0), (low, tokens_at(low))
    guesses = 0
    while low < high:
        guess, slope = (low + high + 1) // 2, (last[1] - before[1]) / (last[0] - before[0])
        if guesses < _INTERPOLATED_GUESSES and slope > 0:
            guess = min(max(last[0] + int((limit - last[1]) // slope), low + 1), high)
        before, last = last, (guess, tokens_at(guess))
        guesses += 1
        if last[1] <= limit:
            low = guess
        else:
            high = guess - 1
    return low


def describe(limit: Limit, before: int, after: int, videos: Iterable[tuple[VideoShape, VideoShape]]) -> str:
    """Describe a fit for the ledger. `videos` has the shape of each video before and after."""
    changes = [f"{old} stayed" if old == new else f"{old} became {new}" for old, new in videos]
    return f"{limit.passed_by(before)}. It now has {after:,}: {'; '.join(changes)}"

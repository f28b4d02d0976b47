"""Writes a fitted video's shape before its name, for a framework that reads it again long after it counts tokens.

As part of the name, the shape follows the video into packs, pairs, the cache of `datasets` and a `tokenized_path`.
"""

import re
from typing import TypeVar

from trainfeed.rows.columns import frame_lists
from trainfeed.rows.fit_videos import VideoShape
from trainfeed.rows.row_errors import CannotFitError

T = TypeVar("T")
MARK = r"^trainfeed-fit:(\d+)x(\d+)x(\d+):"


def marked(video: object, fit: VideoShape | None) -> object:
    """Add the fit to a video's name, or to its first frame's. The type is kept, since an Arrow column has only one."""
    if fit is None:
        return video
    frames = frame_lists.restored(video)
    first = frames[0] if isinstance(frames, list) else video
    if not isinstance(first, str):
        raise CannotFitError("its frames are stored in the row, so none can be left out. Give them as files")
    first = f"trainfeed-fit:{fit.frames}x{fit.height}x{fit.width}:{first}"
    if not isinstance(frames, list):
        return first
    return frame_lists.as_text([first, *frames[1:]]) if isinstance(video, str) else [first, *frames[1:]]


def split(video: T) -> tuple[T | str | list[object], VideoShape | None]:
    """Return the video as its row gave it, and its fit. A list of frames must be a list, and not encoded as text."""
    first = video[0] if isinstance(video, list) and video else video
    if not isinstance(first, str) or not (found := re.match(MARK, first)):
        return video, None
    name, fit = first[found.end() :], VideoShape(*map(int, found.groups()))
    return [name, *video[1:]] if isinstance(video, list) else name, fit

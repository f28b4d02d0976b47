"""Writes a list of frames, or a fitted shape, into a video's name, and reads it back.

An Arrow column has one type, so a list of frames must be text to share a column with video files. A framework may read
a fitted video long after it counts its tokens. As part of the name, the shape follows the video into packs, pairs, the
cache of `datasets` and a `tokenized_path`.
"""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from trainfeed.rows.fit_videos import VideoShape
from trainfeed.rows.row_errors import CannotFitError
from trainfeed.rows.row_ids import column

if TYPE_CHECKING:
    from datasets import Dataset

T = TypeVar("T")
_FRAMES_MARK = "trainfeed-frames:"
FIT_MARK = r"^trainfeed-fit:(\d+)x(\d+)x(\d+):"


def frames_as_text(frames: Sequence[str]) -> str:
    """Encode a list of frames as one string."""
    return _FRAMES_MARK + json.dumps(list(frames))


def restore_frames(video: T) -> T | list[str]:
    """Return the frame list that `video` encodes, or else `video` itself."""
    if isinstance(video, str) and video.startswith(_FRAMES_MARK):
        frames: list[str] = json.loads(video.removeprefix(_FRAMES_MARK))
        return frames
    return video


def made_joinable(datasets: Sequence["Dataset"], name: str) -> list["Dataset"]:
    """Encode frame lists as text, if the column `name` has files in one dataset and frame lists in another."""
    depths = [_depth(dataset, name) for dataset in datasets]
    if not {1, 2} <= set(depths):
        return list(datasets)
    pairs = zip(datasets, depths, strict=True)
    return [_with_lists_as_text(dataset, name) if depth == 2 else dataset for dataset, depth in pairs]


def _depth(dataset: "Dataset", name: str) -> int | None:
    """Return how deeply the column's paths are nested in lists, or None for a stream or a column without paths."""
    import pyarrow as pa

    if not hasattr(dataset, "__len__") or name not in dataset.column_names:
        return None
    depth, kind = 0, dataset.data.schema.field(name).type
    while pa.types.is_list(kind) or pa.types.is_large_list(kind):
        depth, kind = depth + 1, kind.value_type
    return depth if pa.types.is_string(kind) or pa.types.is_large_string(kind) else None


def _with_lists_as_text(dataset: "Dataset", name: str) -> "Dataset":
    texts = [videos and [frames_as_text(frames) for frames in videos] for videos in column(dataset, name).to_pylist()]
    return dataset.remove_columns(name).add_column(name, texts)


def with_fit(video: object, fit: VideoShape | None) -> object:
    """Add the fit to a video's name, or to its first frame's. The type is kept, since an Arrow column has only one."""
    if fit is None:
        return video
    frames = restore_frames(video)
    first = frames[0] if isinstance(frames, list) else video
    if not isinstance(first, str):
        raise CannotFitError("its frames are stored in the row, so none can be left out. Give them as files")
    first = f"trainfeed-fit:{fit.frames}x{fit.height}x{fit.width}:{first}"
    if not isinstance(frames, list):
        return first
    return frames_as_text([first, *frames[1:]]) if isinstance(video, str) else [first, *frames[1:]]


def split_fit(video: T) -> tuple[T | str | list[object], VideoShape | None]:
    """Return the video as its row gave it, and its fit. A list of frames must be a list, and not encoded as text."""
    first = video[0] if isinstance(video, list) and video else video
    if not isinstance(first, str) or not (found := re.match(FIT_MARK, first)):
        return video, None
    name, fit = first[found.end() :], VideoShape(*map(int, found.groups()))
    return [name, *video[1:]] if isinstance(video, list) else name, fit

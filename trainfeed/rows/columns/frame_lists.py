"""Lets frame lists and video files share a column. An Arrow column has one type, so each list is encoded as text."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from trainfeed.rows.row_ids import column

if TYPE_CHECKING:
    from datasets import Dataset

T = TypeVar("T")
_MARK = "trainfeed-frames:"


def as_text(frames: Sequence[str]) -> str:
    """Encode a list of frames as one string."""
    return _MARK + json.dumps(list(frames))


def restored(video: T) -> T | list[str]:
    """Return the frame list that `video` encodes, or else `video` itself."""
    if isinstance(video, str) and video.startswith(_MARK):
        frames: list[str] = json.loads(video.removeprefix(_MARK))
        return frames
    return video


def made_joinable(datasets: Sequence["Dataset"], name: str) -> list["Dataset"]:
    """Encode frame lists as text, if the column `name` has files in one dataset and frame lists in another."""
    depths = [_depth(dataset, name) for dataset in datasets]
    if not {1, 2} <= set(depths):
        return list(datasets)
    return [
        _with_lists_as_text(dataset, name) if depth == 2 else dataset
        for dataset, depth in zip(datasets, depths, strict=True)
    ]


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
    texts = [videos and [as_text(frames) for frames in videos] for videos in column(dataset, name).to_pylist()]
    return dataset.remove_columns(name).add_column(name, texts)

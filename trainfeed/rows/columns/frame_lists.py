"""Lets frame lists and video files share a column. Arrow gives a column one type, so each list is spelled as text."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from trainfeed.rows.row_ids import column

if TYPE_CHECKING:
    from datasets import Dataset

T = TypeVar("T")
_MARK = "trainfeed-frames:"


def as_text(frames: Sequence[str]) -> str:
    return _MARK + json.dumps(list(frames))


def restored(video: T) -> T | list[str]:
    """The frame list that `video` spells, or else `video` itself."""
    if isinstance(video, str) and video.startswith(_MARK):
        frames: list[str] = json.loads(video.removeprefix(_MARK))
        return frames
    return video


def made_joinable(datasets: Sequence["Dataset"], name: str) -> list["Dataset"]:
    """Changes nothing unless the column `name` has files in one dataset and frame lists in another."""
    depths = [_depth(dataset, name) for dataset in datasets]
    if not {1, 2} <= set(depths):
        return list(datasets)
    return [_spelled(dataset, name) if depth == 2 else dataset for dataset, depth in zip(datasets, depths, strict=True)]


def _depth(dataset: "Dataset", name: str) -> int | None:
    """How many lists lie around the column's paths. None for a stream, and where there are no paths."""
    import pyarrow as pa

    if not hasattr(dataset, "__len__") or name not in dataset.column_names:
        return None
    depth, kind = 0, dataset.data.schema.field(name).type
    while pa.types.is_list(kind) or pa.types.is_large_list(kind):
        depth, kind = depth + 1, kind.value_type
    return depth if pa.types.is_string(kind) or pa.types.is_large_string(kind) else None


def _spelled(dataset: "Dataset", name: str) -> "Dataset":
    spelled = [videos and [as_text(frames) for frames in videos] for videos in column(dataset, name).to_pylist()]
    return dataset.remove_columns(name).add_column(name, spelled)

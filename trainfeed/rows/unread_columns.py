"""Finds columns that hold paths of media, yet that the framework does not read. Their rows would train as text."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_SAMPLED_ROWS = 200
_SUFFIXES = {
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".mpg", ".mpeg", ".wmv"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}


@dataclass(frozen=True)
class UnreadColumn:
    name: str
    kind: str  # video, image or audio
    remedy: str  # in the framework's terms
    dataset: str | None = None

    def __str__(self) -> str:
        where = f" of {self.dataset!r}" if self.dataset else ""
        return f"Nothing reads the column {self.name!r}{where}, which holds {self.kind} paths. {self.remedy}"


def kinds_in(rows: Iterable[Mapping[str, object]], read: Collection[str]) -> dict[str, str]:
    """The kind of media in each column that holds any, but for those in `read`."""
    kinds = {}
    for row in rows:
        for name, value in row.items():
            if name not in read and (kind := _kind_of(value)):
                kinds[name] = kind
    return kinds


def kinds_in_dataset(dataset: "Dataset | IterableDataset", read: Collection[str]) -> dict[str, str]:
    """From rows spread over the dataset, or from a stream's first."""
    if not hasattr(dataset, "__len__"):
        return kinds_in(dataset.take(1), read)
    names = [name for name in dataset.column_names if name not in read]
    if not names or not len(dataset):
        return {}
    some = list(range(0, len(dataset), max(len(dataset) // _SAMPLED_ROWS, 1)))
    return kinds_in(dataset.select_columns(names).with_format("arrow")[some].to_pylist(), read)


def _kind_of(value: object) -> str | None:
    if isinstance(value, list) and value:
        kind = _kind_of(value[0])
        is_frame_list = kind == "image" and isinstance(value[0], list)
        return "video" if is_frame_list else kind
    if not isinstance(value, str) or "\n" in value:
        return None
    return _KINDS.get(os.path.splitext(value)[1].lower())

"""Finds columns of media, as paths or bytes, that the framework does not read. Their rows would train as text."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainfeed.errors import DataError
from trainfeed.rows.columns.video_bytes import columns_with_bytes
from trainfeed.video.sources import arrow_refs

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_SAMPLED_ROWS = 200
_SPAN_COLUMNS = ("video_start", "video_end")  # qwen-vl-utils reads these, but only beside the video
_SUFFIXES = {
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".mpg", ".mpeg", ".wmv"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"),
}
# The first bytes of MP4 and MOV (except their audio and image formats), of Matroska and WebM, and of AVI.
_VIDEO_START = re.compile(rb"....ftyp(?!M4A|avif|hei|mif)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}


@dataclass(frozen=True)
class UnreadColumn:
    """Describes a column that the framework ignores, and how to have it read."""

    name: str
    why_it_matters: str  # such as "holds video paths"
    remedy: str  # in the framework's terms
    dataset: str | None = None

    def __str__(self) -> str:
        where = f" of {self.dataset!r}" if self.dataset else ""
        return f"Nothing reads the column {self.name!r}{where}, which {self.why_it_matters}. {self.remedy}"


def refuse_span_columns(dataset: "Dataset | IterableDataset", videos: Collection[str], name: str | None) -> None:
    """Stop if columns that nothing reads say where a video starts or ends, since the whole video would train.

    `videos` names the columns of videos. Rows whose videos have a span of their own may keep such columns.
    """
    columns = getattr(dataset, "column_names", None) or ()
    spans = [column for column in columns if column.strip().lower() in _SPAN_COLUMNS]
    if not spans or not (videos := [column for column in videos if column in columns]):
        return
    for row in itertools.islice(dataset.select_columns([*spans, *videos]), _SAMPLED_ROWS):
        given = str([row[column] for column in videos if row[column]])
        if given != "[]" and "#t=" not in given and any(row[column] is not None for column in spans):
            raise DataError(
                f"{'The dataset' if name is None else repr(name)} has the columns {', '.join(map(repr, spans))}, which "
                "the framework does not read, so each whole video would train. Put the span in the video's name, as in "
                "'clip.mp4#t=8,10'. If the whole video is meant, rename or remove those columns."
            )


def kinds_in(rows: Iterable[Mapping[str, object]], read: Collection[str]) -> dict[str, str]:
    """Return the kind of media in each column that holds any, except for the columns in `read`."""
    kinds = {}
    for row in rows:
        for name, value in row.items():
            if name not in read and (kind := _kind_of(value)):
                kinds[name] = kind
    return kinds


def kinds_in_dataset(dataset: "Dataset | IterableDataset", read: Collection[str]) -> dict[str, str]:
    """Return `kinds_in` for rows spread over the dataset, or for the first row of a stream."""
    if not hasattr(dataset, "__len__"):
        return kinds_in(dataset.take(1), read)
    names = [name for name in dataset.column_names if name not in read]
    if not names or not len(dataset):
        return {}
    heavy = [name for name in columns_with_bytes(dataset) if name in names]
    kinds = kinds_in([{name: dataset.data.column(name)[0].as_py() for name in heavy}], read)
    if light := [name for name in names if name not in heavy]:
        some = list(range(0, len(dataset), max(len(dataset) // _SAMPLED_ROWS, 1)))
        kinds.update(kinds_in(dataset.select_columns(light).with_format("arrow")[some].to_pylist(), read))
    return kinds


def _kind_of(value: object) -> str | None:
    if isinstance(value, list) and value:
        kind = _kind_of(value[0])
        is_frame_list = kind == "image" and isinstance(value[0], list)
        return "video" if is_frame_list else kind
    if isinstance(value, Mapping) and "bytes" in value:
        return _kind_of(value.get("path")) or _kind_of(value["bytes"])
    if isinstance(value, bytes):
        return "video" if _VIDEO_START.match(value) else None
    if arrow_refs.is_reference(value):
        return "video"
    if not isinstance(value, str) or "\n" in value:
        return None
    return _KINDS.get(os.path.splitext(value)[1].lower())

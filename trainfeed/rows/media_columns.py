"""Turns videos that a dataset holds as bytes into references, and finds columns of media that nothing reads.

The references are made before any map can copy the bytes. `datasets` maps its Arrow files into memory as they are, so
each video is one contiguous range of such a file. The rows of a column that nothing reads would train as text.
"""

import bisect
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from trainfeed.errors import DataError, SettingsError
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import video_names
from trainfeed.video.sources import arrow_refs, fragments
from trainfeed.video.sources.places import label_of

if TYPE_CHECKING:
    import datasets
    import pyarrow
    from datasets import Dataset, IterableDataset

Rows = TypeVar("Rows", "datasets.Dataset", "datasets.IterableDataset")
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


def refer_to_videos(dataset: "datasets.Dataset", column: str) -> "datasets.Dataset":
    """Replace the videos in a column with short texts that trainfeed reads as it does paths. No video is copied.

    The texts point into the dataset's Arrow files, so they hold for as long as those files stay where they are. They
    can be mapped, saved to JSON, and given to `read_video`, to both frameworks, or to a processor under `attach`.

    Args:
        dataset: A `datasets.Dataset`. If it is in memory and not in files, each text holds all of a video's bytes.
        column: Its column of raw bytes, of {"bytes", "path"} or of `datasets.Video`, one a row or in lists. An entry
            with no bytes becomes its path.

    Raises:
        DataError: `dataset` is a stream, or has no such column of videos.
    """
    if not hasattr(dataset, "__len__"):
        raise DataError("refer_to_videos needs a dataset in files. Load it without streaming=True.")
    if column not in columns_with_bytes(dataset):
        others = ", ".join(map(repr, columns_with_bytes(dataset))) or "none"
        raise DataError(f"The dataset has no column {column!r} of bytes; it has {others}.")
    return _with_references(dataset, column, column)


def columns_with_bytes(dataset: "datasets.Dataset | datasets.IterableDataset") -> list[str]:
    """Return the columns whose type can hold video bytes. A list of lists holds frames, which the frameworks read."""
    import pyarrow as pa

    def holds_bytes(kind: pa.DataType) -> bool:
        kind = kind.value_type if _is_list(kind) else kind
        if pa.types.is_struct(kind):
            return "bytes" in [field.name for field in kind]
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    schema = dataset.features.arrow_schema if dataset.features else ()
    return [field.name for field in schema if holds_bytes(field.type)]


def without_bytes(session: ReadingSession, dataset: Rows, columns: Collection[str], name: str) -> Rows:
    """Replace the bytes in `columns` with references. A stream keeps its bytes, undecoded, for `as_text`."""
    for column in columns_with_bytes(dataset):
        if column not in columns:
            continue
        if session.reader is None:
            raise SettingsError(
                f"The column {column!r} of {name!r} holds videos as bytes, which the stock reader cannot read. "
                "Leave video_backend at its default."
            )
        if hasattr(dataset, "__len__"):
            dataset = _with_references(dataset, column, os.path.basename(name.rstrip("/")))
        else:
            dataset = _undecoded(dataset, column)
    return dataset


def _undecoded(stream: "datasets.IterableDataset", column: str) -> "datasets.IterableDataset":
    import datasets

    plain = datasets.Features.from_arrow_schema(stream.features.arrow_schema.remove_metadata())[column]
    return stream if plain == stream.features[column] else stream.cast_column(column, plain)


def missing_file(dataset: "datasets.Dataset", column: str) -> str | None:
    """Return an Arrow file that the column's references need and that is gone or has changed, if there is one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column not in dataset.column_names or dataset.data.schema.field(column).type != pa.list_(pa.string()):
        return None
    texts = pc.replace_substring_regex(pc.list_flatten(dataset.data.column(column)), video_names.FIT_MARK, "")
    files = {}
    for text in texts.filter(pc.starts_with(texts, arrow_refs.MARK)):
        found = arrow_refs.resolved(fragments.split(text.as_py())[0])
        if isinstance(found, arrow_refs.InFile):
            files[found.holder] = found
    for path, found in files.items():
        try:
            found.status()
        except OSError:
            return path
    return None


def is_record(video: object) -> bool:
    """Return whether a video is given as bytes, or as a mapping with a "bytes" key."""
    return isinstance(video, bytes) or (isinstance(video, Mapping) and "bytes" in video)


def as_text(video: object) -> object:
    """Turn a streamed row's video bytes, which are in no file, into text. The frameworks accept only text."""
    if not is_record(video):
        return video
    data, path = (video["bytes"], video.get("path")) if isinstance(video, Mapping) else (video, None)
    if path and not data:
        return path
    data = data if isinstance(data, bytes) else b""
    label, fragment = _label(path, f"{len(data):,} bytes")
    return arrow_refs.holding(data, label) + fragment


def _label(path: object, place: str) -> tuple[str, str]:
    """Return a video's label for messages, and separately the `#fragment` that ends its path."""
    base, fragment = fragments.split(path) if isinstance(path, str) else ("", "")
    return label_of(base, place), fragment and f"#{fragment}"


def _is_list(kind: "pyarrow.DataType") -> bool:
    import pyarrow as pa

    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _with_references(dataset: "datasets.Dataset", column: str, name: str) -> "datasets.Dataset":
    import pyarrow as pa

    files, values = _MappedFiles(), dataset.data.column(column)
    texts: list[object] = []
    for chunk in values.chunks:
        rows = [f"row {len(texts) + at + 1} of {name}" for at in range(len(chunk))]
        texts += _lists(chunk, rows, files) if _is_list(chunk.type) else _singles(chunk, rows, files)
    if (order := getattr(dataset, "_indices", None)) is not None:
        texts = [texts[at] for at in order.column(0).to_pylist()]
    kind = pa.list_(pa.string()) if _is_list(values.type) else pa.string()
    if len(dataset.column_names) == 1:  # with no column it would have no rows either
        return type(dataset)(pa.table({column: pa.array(texts, kind)}))
    return dataset.remove_columns(column).add_column(column, pa.array(texts, kind))


def _lists(chunk: "pyarrow.Array", rows: list[str], files: "_MappedFiles") -> list[list[str] | None]:
    lists: list[list[str] | None] = []
    for row, videos in zip(rows, chunk, strict=True):
        if not videos.is_valid:
            lists.append(None)
            continue
        places = [row] if len(videos) == 1 else [f"video {at + 1} in {row}" for at in range(len(videos))]
        texts = _singles(videos.values, places, files)
        lists.append([text or arrow_refs.holding(b"", f"<{at}>") for text, at in zip(texts, places, strict=True)])
    return lists


def _singles(chunk: "pyarrow.Array", places: list[str], files: "_MappedFiles") -> list[str | None]:
    """Return a reference or a path for each value, or None where a row has no video."""
    import pyarrow as pa

    data, paths = chunk, [None] * len(chunk)
    if pa.types.is_struct(chunk.type):
        data = chunk.field("bytes")
        paths = chunk.field("path").to_pylist() if chunk.type.get_field_index("path") >= 0 else paths
    texts: list[str | None] = []
    is_there = chunk.is_valid().to_pylist()
    for at, (address, size) in enumerate(_extents(data)):
        if not is_there[at] or (paths[at] and not size):
            texts.append(paths[at] if is_there[at] else None)
            continue
        label, fragment = _label(paths[at], places[at])
        if size and (found := files.find(address, size)):
            texts.append(arrow_refs.to_file(*found, size, label) + fragment)
        else:
            texts.append(arrow_refs.holding(data[at].as_py() if size else b"", label) + fragment)
    return texts


def _extents(data: "pyarrow.Array") -> list[tuple[int, int]]:
    """Return each value's address in memory and its size, without reading its bytes."""
    import pyarrow as pa

    if pa.types.is_null(data.type) or not len(data):  # JSON lines give that type to bytes that are all null
        return [(0, 0)] * len(data)
    if not (pa.types.is_binary(data.type) or pa.types.is_large_binary(data.type)):
        raise DataError(f'The "bytes" of a video must be binary, and these are of the type {data.type}.')
    _, offsets, content = data.buffers()
    width = np.int64 if pa.types.is_large_binary(data.type) else np.int32
    starts = np.frombuffer(offsets, width, data.offset + len(data) + 1)[data.offset :].astype(np.int64)
    sizes = np.diff(starts) * data.is_valid().to_numpy(zero_copy_only=False)
    return list(zip((starts[:-1] + (0 if content is None else content.address)).tolist(), sizes.tolist(), strict=True))


class _MemoryMapping(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class _MappedFiles:
    """Finds the file that is mapped at an address of this process, from proc(5). Arrow does not say."""

    def __init__(self) -> None:
        self._mappings: list[_MemoryMapping] = []
        self._sizes: dict[str, int | None] = {}
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                extent, _, offset, _, _, *path = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
                if path and path[0].startswith("/"):
                    start, end = (int(address, 16) for address in extent.split("-"))
                    self._mappings.append(_MemoryMapping(start, end, int(offset, 16), path[0]))
        self._starts = [mapping.start for mapping in self._mappings]

    def find(self, address: int, size: int) -> tuple[str, int, int] | None:
        """Return the file's path, its size and the offset in it. Return None for the heap or a deleted file."""
        mapping = self._mappings[bisect.bisect_right(self._starts, address) - 1]
        if not mapping.start <= address <= mapping.end - size:
            return None
        if mapping.path not in self._sizes:
            self._sizes[mapping.path] = os.path.getsize(mapping.path) if os.path.isfile(mapping.path) else None
        file_size = self._sizes[mapping.path]
        return None if file_size is None else (mapping.path, file_size, mapping.offset + address - mapping.start)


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
    if small := [name for name in names if name not in heavy]:
        some = list(range(0, len(dataset), max(len(dataset) // _SAMPLED_ROWS, 1)))
        kinds.update(kinds_in(dataset.select_columns(small).with_format("arrow")[some].to_pylist(), read))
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

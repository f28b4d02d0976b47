"""Turns videos that a dataset holds as bytes into references, before any map can copy them.

`datasets` maps its Arrow files into memory as they are, so each video is one contiguous range of such a file.
"""

import bisect
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from trainfeed.errors import DataError, SettingsError
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.columns import video_names
from trainfeed.video.sources import arrow_refs, fragments

if TYPE_CHECKING:
    import datasets
    import pyarrow

Rows = TypeVar("Rows", "datasets.Dataset", "datasets.IterableDataset")


def refer_to_videos(dataset: "datasets.Dataset", column: str) -> "datasets.Dataset":
    """Replace the videos in a column with short texts that trainfeed reads as it does paths. No video is copied.

    The texts point into the dataset's Arrow files, so they hold for as long as those files stay where they are. They
    can be mapped, saved to JSON, and given to `read_video`, to both frameworks, or to a processor under `attach`.

    Args:
        dataset: A `datasets.Dataset`. Of one that is in memory and not in files, each text holds the whole video.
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
    return arrow_refs.label_of(base, place), fragment and f"#{fragment}"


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

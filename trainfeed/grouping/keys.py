"""Finds the rows that start alike, from a dataset's columns. A wrong answer can cost time and memory, and no more."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trainfeed.balance.arrange import Mask, Numbers
from trainfeed.rows.row_ids import in_row_order

if TYPE_CHECKING:
    import datasets
    import pyarrow

_TOKEN_COLUMNS = ("input_ids", "chosen_input_ids")
_MESSAGE_COLUMNS = ("messages", "rejected_messages", "prompt")
_OTHER_COLUMNS = re.compile("(rejected_)?(videos|images|audios)|tools|objects|chat_template_kwargs")
_VIDEO_TAG, _MEDIA_TAGS = "<video>", ("<video>", "<image>", "<audio>")
_CHUNK_ROWS = 1024
Start = tuple[object, object]  # what comes before a row's first video, and before its last medium


@dataclass(frozen=True)
class RowKeys:
    """Holds two numbers for each row. Rows with an equal number have that part in common."""

    first_video: Numbers  # the first video, and the text before it
    all_media: Numbers  # all videos, images and audio, and the text before the last of them
    has_video: Mask


def has_text(dataset: "datasets.Dataset") -> bool:
    """Return whether a dataset has a column that shows what comes before a row's video."""
    return not {*_TOKEN_COLUMNS, *_MESSAGE_COLUMNS}.isdisjoint(dataset.column_names)


def keys_of(dataset: "datasets.Dataset", media_tokens: Mapping[str, int]) -> RowKeys:
    """Return the keys of all rows. `media_tokens` has the token id that stands for a "video", "image" or "audio"."""
    names = _video_numbers(dataset.data.column("videos"))
    is_repeated = (names >= 0) & (np.bincount(names + 1)[names + 1] > 1)
    hashes, start = np.zeros((2, len(names)), np.int64), 0
    # In the table's own order, which is many times faster to read than a shuffle of it.
    for chunk in dataset.data.table.select(_columns(dataset)).to_batches(_CHUNK_ROWS):
        if len(chosen := np.flatnonzero(is_repeated[start : start + len(chunk)])):
            hashes[:, start + chosen] = _hashes(chunk.take(chosen), media_tokens)
        start += len(chunk)
    rows = in_row_order(dataset, np.arange(len(names)))
    first_video, all_media = np.where(is_repeated[rows], hashes[:, rows], np.arange(len(rows)))
    return RowKeys(first_video, all_media, names[rows] >= 0)


def sampled_keys(dataset: "datasets.Dataset", media_tokens: Mapping[str, int], rows: int) -> RowKeys:
    """Return the keys of about `rows` rows, which are all the rows of some videos."""
    names = in_row_order(dataset, _video_numbers(dataset.data.column("videos")))
    with_video = np.flatnonzero(names >= 0)
    turn = np.random.default_rng(0).permutation(names.max() + 1)[names[with_video]]
    chosen = np.sort(with_video[np.argsort(turn, kind="stable")[:rows]])
    table = dataset.select_columns(_columns(dataset)).with_format("arrow")[chosen.tolist()]
    first_video, all_media = np.hstack([_hashes(chunk, media_tokens) for chunk in table.to_batches() if len(chunk)])
    return RowKeys(first_video, all_media, np.ones(len(chosen), np.bool_))


def _columns(dataset: "datasets.Dataset") -> list[str]:
    texts = [name for name in _MESSAGE_COLUMNS if name in dataset.column_names]
    texts = texts or [name for name in _TOKEN_COLUMNS if name in dataset.column_names]
    return texts + list(filter(_OTHER_COLUMNS.fullmatch, dataset.column_names))


def _video_numbers(videos: "pyarrow.ChunkedArray") -> Numbers:
    """Number the rows by the name of their first video, or of its first frame. A row without one gets -1."""
    import pyarrow as pa
    import pyarrow.compute as pc

    numbers, rows = np.full(len(videos), -1), np.arange(len(videos))
    while pa.types.is_list(videos.type) or pa.types.is_large_list(videos.type):
        rows = rows[np.asarray(pc.list_value_length(videos).fill_null(0)) > 0]
        videos = pc.list_flatten(pc.list_slice(videos, 0, 1))
    if pa.types.is_string(videos.type) or pa.types.is_large_string(videos.type):
        numbers[rows] = np.asarray(pc.index_in(videos, pc.unique(videos)))
    else:  # only the hashes can tell these apart
        numbers[rows] = 0
    return numbers


def _hashes(chunk: "pyarrow.RecordBatch", media_tokens: Mapping[str, int]) -> Numbers:
    """Return the two keys of each row in a chunk, as two lines."""
    columns = dict(zip(chunk.schema.names, chunk.columns, strict=True))
    starts: list[Iterable[Start]] = [
        _token_starts(values, media_tokens) if name in _TOKEN_COLUMNS else map(_message_start, values.to_pylist())
        for name, values in columns.items()
        if not _OTHER_COLUMNS.fullmatch(name)
    ]
    others = {name: values.to_pylist() for name, values in columns.items() if _OTHER_COLUMNS.fullmatch(name)}
    digests = bytearray()
    rows = zip(others["videos"], zip(*starts, strict=True), zip(*others.values(), strict=True), strict=True)
    for videos, texts, media in rows:
        first_video = videos[:1] if isinstance(videos, list) else videos
        for key in ((first_video, texts[0][0]), (media, texts)):
            digests += hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()
    return np.frombuffer(digests, np.int64).reshape(-1, 2).T


def _token_starts(values: "pyarrow.Array", media_tokens: Mapping[str, int]) -> Iterator[Start]:
    ids, ends = np.asarray(values.flatten()), np.cumsum(np.asarray(values.value_lengths().fill_null(0)))
    starts = np.concatenate([[0], ends[:-1]])
    videos = np.append(np.flatnonzero(ids == media_tokens.get("video")), len(ids))
    media = np.append(-1, np.flatnonzero(np.isin(ids, list(media_tokens.values()))))
    firsts, lasts = np.minimum(videos[np.searchsorted(videos, starts)], ends), media[np.searchsorted(media, ends) - 1]
    for start, first, last in zip(starts.tolist(), firsts.tolist(), np.maximum(lasts, firsts).tolist(), strict=True):
        yield hashlib.sha1(ids[start:first].data).digest(), hashlib.sha1(ids[start:last].data).digest()


def _message_start(messages: Any) -> Start:
    """Return the text before a conversation's first video, and before its last medium."""
    turns = [turn for turn in messages if isinstance(turn, Mapping)] if isinstance(messages, list) else []
    texts = [f"\0{turn.get('role')}\0{_as_text(turn.get('content'))}" for turn in turns]
    text = "".join(texts) or str(messages)
    if _VIDEO_TAG not in text:  # ms-swift puts a missing tag at the start of the first turn after the system's
        system = texts[0] if turns and turns[0].get("role") == "system" else ""
        text = system + _VIDEO_TAG + text.removeprefix(system)
    return text[: text.index(_VIDEO_TAG)], text[: max(map(text.rfind, _MEDIA_TAGS))]


def _as_text(content: object) -> str:
    """Return a turn's content with tags for its media. transformers gives it as a list of parts."""
    if not isinstance(content, list):
        return str(content)
    parts = (part if isinstance(part, Mapping) else {"text": part} for part in content)
    return "".join(str(part.get("text") or f"<{part.get('type')}>") for part in parts)

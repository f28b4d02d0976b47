"""Checks the columns of ms-swift's datasets (discarded columns, tags with no media), and lets datasets be joined."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_ext.modules import swift_module
from trainfeed.rows import media_columns, video_names
from trainfeed.rows.media_columns import UnreadColumn, kinds_in, kinds_in_dataset, refuse_span_columns
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import TagCount, TagError
from trainfeed.rows.row_ids import ROW, RowCatalog, SampleRowIds, has_ids, is_stream
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from datasets import Dataset
    from swift.dataset import RowPreprocessor


def join(original: Original, /, datasets: list["Dataset"], *args: object, **kwargs: object) -> "Dataset | None":
    """Join datasets, even if some have paths and others lists of frames."""
    return original(video_names.made_joinable(datasets, "videos"), *args, **kwargs)


def _unread(kinds: Mapping[str, str], file: str | None = None) -> list[UnreadColumn]:
    remedy = 'Rename it to {1}s, or set columns: {{"{0}": "{1}s"}}.'
    return [UnreadColumn(name, f"holds {kind} paths", remedy.format(name, kind), file) for name, kind in kinds.items()]


def record_unread(framework: Any, original: Original, /, dataset: "Dataset") -> "Dataset":
    """Record the columns of media that ms-swift is about to remove. Refuse columns of time spans."""
    file = _file_of(framework.provenance.catalog, dataset)
    if "chat_template_kwargs" not in (dataset.features or ()):  # ms-swift's own place for a span
        refuse_span_columns(dataset, video_columns(), file)
    if has_ids(dataset):
        kinds = kinds_in_dataset(dataset, swift_module("preprocessor").RowPreprocessor.standard_keys)
        framework.unread_columns += _unread(kinds, file)
    return original(dataset)


def _file_of(catalog: RowCatalog, dataset: "Dataset") -> str | None:
    if not has_ids(dataset) or not len(dataset):
        return None
    return catalog.place(SampleRowIds.read(catalog, dataset).of(0)[0]).file


def record_ambiguous(framework: Any, original: Original, preprocessor: "RowPreprocessor", /, dataset: Any) -> Any:
    """Record columns that could each be the query, response or system. ms-swift takes none, and trains without it."""
    if type(preprocessor).preprocess is not swift_module("preprocessor").ResponsePreprocessor.preprocess:
        return original(preprocessor, dataset)  # other preprocessors know which of them to read
    file = _file_of(framework.provenance.catalog, dataset)
    for part in ("query", "response", "system"):
        candidates = [name for name in dataset.features if preprocessor.columns.get(name.lower()) == part]
        if part == "response" and len(candidates) != 1 and part not in candidates:
            names = ", ".join(repr(name) for name in dataset.features if not name.endswith(ROW))
            framework.label_hints.append(
                f"ms-swift cannot tell which column of {file or 'the dataset'!r} is the answer: "
                f"it has {names}. Rename that column to 'response', with no spaces"
            )
        if len(candidates) < 2 or part in candidates:
            continue
        first, others = candidates[0], " or ".join(map(repr, candidates[1:]))
        remedy = f'ms-swift takes none of them. Choose one, as with columns: {{"{first}": "{part}"}}.'
        column = UnreadColumn(first, f"could be the {part}, as could {others}", remedy, file)
        if is_stream(dataset):  # a stream's plan does not report columns
            console.say(str(column))
        else:
            framework.unread_columns.append(column)
    return original(preprocessor, dataset)


def video_columns(preprocessor: "RowPreprocessor | None" = None) -> list[str]:
    """Return the video columns in lower case, as ms-swift matches them, and those that `preprocessor` maps to one."""
    names = [name for name in swift_module("preprocessor").RowPreprocessor.standard_keys if name.endswith("videos")]
    renames = {} if preprocessor is None else preprocessor.columns
    return names + [old.lower() for old, new in renames.items() if new in names]


def leaves_videos_alone(preprocessor: "RowPreprocessor") -> bool:
    """Return whether the preprocessor is a built-in one. A user's or a registered dataset's may use the video bytes."""
    steps = (preprocessor.prepare_dataset, preprocessor.preprocess, preprocessor.batched_preprocess)
    return all(step.__module__ == swift_module("preprocessor").__name__ for step in steps)


def with_plain_videos(sample: Row, streams: bool) -> Row:
    """Put a single video of bytes in a list, as ms-swift does for a path. In a stream, also turn bytes into text."""
    for name in [name for name in sample if name.endswith("videos")]:
        if name != "videos" and name not in video_columns():
            continue
        videos = [sample[name]] if media_columns.is_record(sample[name]) else sample[name]
        if isinstance(videos, list):
            sample[name] = [media_columns.as_text(video) for video in videos] if streams else videos
    return sample


def require_media(row: Row) -> None:
    """Refuse a row with more tags than media. ms-swift adds missing tags, but trains an extra tag as text."""
    # An answer may mention a tag, as in HTML.
    asked = [turn.get("content") or "" for turn in row.get("messages") or () if turn.get("role") != "assistant"]
    if not all(isinstance(text, str) for text in asked):  # its media are inside the turns
        return
    text = "\n".join(asked)
    counts = [
        TagCount(kind, f"<{kind}>", text.count(f"<{kind}>"), len(row.get(f"{kind}s") or ()))
        for kind in ("image", "video", "audio")
    ]
    if any(each.tags > each.files for each in counts):
        unread = _unread(kinds_in([row], swift_module("preprocessor").RowPreprocessor.standard_keys))
        raise TagError(". ".join(map(str, [TagError.of(counts), *unread])))

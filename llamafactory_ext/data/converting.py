"""Records why LLaMA-Factory's format conversion empties a row or fails on it. Stock keeps no reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from trainfeed.errors import DataError
from trainfeed.rows import media_columns, video_names
from trainfeed.rows.media_columns import UnreadColumn, kinds_in_dataset, refuse_span_columns
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_ids import ROW, start_of
from trainfeed.runtime.console import count
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from datasets import Dataset
    from llamafactory.data.converter import DatasetConverter
    from llamafactory.data.parser import DatasetAttr

REMARKS = "trainfeed_remarks"  # a column between conversion and tokenizing
_COLUMNS = (
    *("prompt", "query", "response", "history", "messages", "system", "tools"),
    *("images", "videos", "audios", "chosen", "rejected", "kto_tag"),
)


class Remarks(TypedDict):
    """What the conversion found out about a row. A field is empty where it does not apply."""

    flaw: str  # why the row cannot be used
    crashes: bool  # whether the conversion raised an error, instead of emptying the row
    unread: str  # the message about its dataset's unread columns


def merge_datasets(original: Original, /, datasets: list["Dataset"], *args: object, **kwargs: object) -> "Dataset":
    """Merge datasets, even if some have paths and others lists of frames."""
    return original(video_names.made_joinable(datasets, "_videos"), *args, **kwargs)


def _mapped_columns(attr: "DatasetAttr") -> list[str]:
    return [name for role in _COLUMNS if (name := getattr(attr, role, None))]


def unread_columns(dataset: "Dataset", attr: "DatasetAttr") -> list[UnreadColumn]:
    """Return the dataset's columns of media that dataset_info.json does not name. Refuse columns of time spans."""
    refuse_span_columns(dataset, [attr.videos] if attr.videos else [], attr.dataset_name)
    remedy = 'Add "{}s": "{}" to its columns in dataset_info.json.'
    return [
        UnreadColumn(name, f"holds {kind} paths", remedy.format(kind, name), attr.dataset_name)
        for name, kind in kinds_in_dataset(dataset, _mapped_columns(attr)).items()
    ]


def with_remarks(unread: list[UnreadColumn], original: Original, /, *args: object, **kwargs: object) -> "Converting":
    """Return LLaMA-Factory's converter inside a `Converting`."""
    return Converting(original(*args, **kwargs), " ".join(map(str, unread)))


@dataclass
class Converting:
    """Converts a row and adds its `Remarks`. Its pickle is in the cache key, so stock's cached result is not reused."""

    converter: "DatasetConverter"
    unread: str

    def __call__(self, example: Row) -> Row:
        attr = self.converter.dataset_attr
        try:
            converted = self.converter(example)
        except Exception as error:
            self._refuse_a_missing_column(example, error)
            return self._flawed(example, _flaw_of_turns(attr, example) or f"{type(error).__name__}: {error}", True)
        if not converted["_prompt"] and (flaw := _flaw_of_turns(attr, example)):
            return self._flawed(example, flaw, False)
        if converted["_videos"]:
            converted["_videos"] = [media_columns.as_text(video) for video in converted["_videos"]]
        return {**converted, REMARKS: Remarks(flaw="", crashes=False, unread=self.unread)}

    def _refuse_a_missing_column(self, example: Row, error: Exception) -> None:
        """Stop the run if a column is missing, because then every row of the dataset would fail."""
        attr = self.converter.dataset_attr
        name = error.args[0] if isinstance(error, KeyError) and error.args else None
        if name in _mapped_columns(attr) and name not in example:
            columns = ", ".join(repr(column) for column in example if column != ROW)
            raise DataError(
                f"The dataset {attr.dataset_name!r} has no column {name!r}; it has {columns}. "
                "Fix the file, or its columns in dataset_info.json."
            ) from error

    def _flawed(self, example: Row, flaw: str, crashes: bool) -> Row:
        """Return a placeholder with the types of a good row. Arrow could not infer them from empty lists."""
        turns = [{"role": "user", "content": start_of(example)}]
        return {
            "_prompt": turns,
            "_response": turns,
            "_system": "",
            "_tools": "",
            "_images": None,
            "_videos": None,
            "_audios": None,
            REMARKS: Remarks(flaw=flaw, crashes=crashes, unread=self.unread),
        }


def _flaw_of_turns(attr: "DatasetAttr", example: Row) -> str | None:
    messages = example.get(attr.messages)
    if attr.formatting not in ("sharegpt", "openai") or attr.messages not in example:
        return None
    if not messages:
        return f"its {attr.messages!r} is empty"
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return f"its {attr.messages!r} is not a list of turns"
    for key in (attr.role_tag, attr.content_tag):
        if key not in messages[0]:
            return f"its turns have no {key!r}. Set role_tag and content_tag under tags in dataset_info.json"
    return _flaw_of_roles(attr, [message.get(attr.role_tag) for message in messages])


def _flaw_of_roles(attr: "DatasetAttr", roles: Sequence[object]) -> str | None:
    sides = (attr.user_tag, attr.observation_tag), (attr.assistant_tag, attr.function_tag)
    first = 1 if attr.system_tag and roles[0] == attr.system_tag else 0
    turns = 0
    for at in range(first, len(roles)):
        if attr.formatting == "openai" and at and roles[at] == roles[at - 1] == attr.observation_tag:
            continue  # it joins several tools' answers into one turn
        if roles[at] not in sides[turns % 2]:
            flaw = f"turn {at + 1} has the role {roles[at]!r}, where {sides[turns % 2][0]!r} is expected"
            is_known = roles[at] in (*sides[0], *sides[1], attr.system_tag)
            return flaw if is_known else f"{flaw}. Fix the row, or the tags in dataset_info.json"
        turns += 1
    if turns % 2 != (1 if attr.ranking else 0):
        expected = attr.user_tag if attr.ranking else attr.assistant_tag
        return f"it has {count(turns, 'turn')}, and the last must have the role {expected!r}"
    return None

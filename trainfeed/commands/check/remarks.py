"""Finds rows that train but are probably mistakes: duplicates, empty answers, and videos that validation also has."""

import functools
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

from trainfeed.commands.job import Job
from trainfeed.reading.media_files import path_of
from trainfeed.reading.reader import display_name
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.provenance import hash_row
from trainfeed.rows.row_ids import ROW
from trainfeed.rows.video_names import restore_frames
from trainfeed.video.sources import arrow_refs, fragments, places

DUPLICATE, EMPTY_ANSWER = "duplicate row", "empty answer"
IN_BOTH = "video in both the training and the validation set"
_ROWS_AT_ONCE = 64


def _rows(job: Job, wanted: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each of these rows once. LLaMA-Factory's columns lose their prefix."""
    # ms-swift adds the name of the set, and for KTO another row's answer.
    added = {"dataset", "rejected_response"} if job.session.framework.options.get("rlhf_type") == "kto" else {"dataset"}
    for table in job.converted:
        for batch in table.with_format("arrow").iter(_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                if row[ROW] in wanted:
                    wanted.remove(row[ROW])
                    yield row[ROW], {name.lstrip("_"): value for name, value in row.items() if name not in added}


def _has_empty_answer(row: dict[str, Any], expected: int) -> bool:
    """Return whether a row has more than the `expected` number of empty answers."""
    answers = [row.get("rejected_response")]
    for column in ("messages", "rejected_messages") if "messages" in row else ("prompt", "response"):
        # `datasets` may hold a turn as JSON text.
        turns = [json.loads(turn) if isinstance(turn, str) else turn for turn in row.get(column) or ()]
        answers += [turn.get("content") for turn in turns if turn.get("role") == "assistant"]
    return sum(isinstance(text, str) and not text.strip() for text in answers) > expected


def _videos(row: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each video of a row. A list of frames is known by its first frame."""
    for video in map(restore_frames, row.get("videos") or ()):
        if name := path_of(video[0] if isinstance(video, list) and video else video):
            yield fragments.split(name)[0]


def find(job: Job, lost: Collection[int | None]) -> list[RowEvent]:
    """Return an event for each such row that is not among the `lost`."""

    @functools.cache
    def identity(video: str) -> object:
        if arrow_refs.is_reference(video):
            return hash_row({"video": video})
        if places.is_url_or_reference(video):
            return places.shown(video)
        return os.path.realpath(video if os.path.exists(video) else os.path.join(job.session.archived.root, video))

    catalog, events, trained = job.provenance.catalog, [], dict[object, int]()
    empty_answers = int(job.session.framework.options.get("stage") == "kto")  # LLaMA-Factory adds one to each row
    for split in job.datasets:
        hashes: dict[int, int] = {}
        for number, row in _rows(job, set(job.row_ids(split).ids.tolist()).difference(lost)):
            hashes[number] = hash_row(row)
            if _has_empty_answer(row, empty_answers):
                events.append(RowEvent(number, "flagged", EMPTY_ANSWER))
            for video in _videos(row) if len(job.datasets) > 1 else ():
                if split == "train":
                    trained.setdefault(identity(video), number)
                elif (other := trained.get(identity(video))) is not None:
                    name = display_name(video)
                    detail = f"{name!r} is trained on in {catalog.name(other)}"
                    events.append(RowEvent(number, "flagged", IN_BOTH, detail, name))
        seen: dict[int, int] = {}
        for number in sorted(hashes):  # the framework may have shuffled them
            if (first := seen.setdefault(hashes[number], number)) != number:
                events.append(RowEvent(number, "flagged", DUPLICATE, f"it is the same as {catalog.name(first)}"))
    return sorted(events, key=lambda event: event.row or 0)

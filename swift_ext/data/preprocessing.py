"""Records what ms-swift's templates and preprocessors do to a row: which rows they drop or cut, and why."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from swift_ext.data.columns import require_media, with_plain_videos
from swift_ext.modules import swift_module
from swift_ext.video import fit_videos
from trainfeed.loader.fillers import IGNORED
from trainfeed.monitor.facts import video_variables
from trainfeed.reading import recording
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import INVALID, OVER_LENGTH, Action, EventQueue, RowEvent
from trainfeed.rows.preprocessing.row_map import Outcome, Row, RowIds, RowMap, columns_of, rows_of
from trainfeed.rows.row_errors import CutsMediaError, MediaFolder, NoLabelError, ends_the_run, event_for_error
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from swift.dataset import RowPreprocessor
    from swift.template import Template
    from transformers import Trainer

_MEDIA_ROOT = "ROOT_IMAGE_DIR"
# On the template, so that it reaches spawned workers, and the key of the `datasets` cache.
_HINTS = "trainfeed_label_hints"
_LABELS = {"train": ("labels",), "rlhf": ("chosen_labels", "rejected_labels"), "kto": ("chosen_labels",)}


def event_of(row: int | None, action: Action, error: Exception) -> RowEvent:
    """Return the row event for an error that ms-swift raised on this row."""
    if isinstance(error, swift_module("template").MaxLengthError):  # raised only under `truncation_strategy: delete`
        return RowEvent(row, action, OVER_LENGTH, str(error))
    if isinstance(error, MediaError) and error.kind == "frame":  # looked for only in the working folder
        return event_for_error(row, action, error)
    return event_for_error(row, action, error, MediaFolder(_MEDIA_ROOT, os.environ.get(_MEDIA_ROOT, "")))


class Preprocessing(RowMap):
    """Runs an ms-swift row preprocessor on one row at a time, to see the errors that it would hide."""

    def __init__(
        self, session: ReadingSession, event_queue: EventQueue, preprocessor: "RowPreprocessor", strict: bool
    ) -> None:
        super().__init__(session, event_queue)
        self.preprocessor = preprocessor
        self.media_root = os.environ.get(_MEDIA_ROOT, "")
        self.only_measures = isinstance(preprocessor, swift_module("dataset_utils").AddLengthPreprocessor)
        self.purpose = "count" if self.only_measures else "train"
        self._strict = strict
        # To a text model a tag is text. Those that have a template come later, when the tags have been checked.
        self._checks_tags = getattr(session, "takes_media", False) and not hasattr(preprocessor, "template")
        # qwen-vl-utils' limits shape the tokens, yet are in no cache key of ms-swift's.
        self._limits = sorted(video_variables().items()) if hasattr(preprocessor, "template") else []

    def event_if_skippable(self, row_id: int | None, error: Exception) -> RowEvent | None:
        return None if self._strict or ends_the_run(error) else event_of(row_id, "dropped", error)

    def run(self, rows: list[Row], ids: RowIds) -> Outcome:
        # In strict mode ms-swift logs advice to turn that off.
        with patching.replaced(swift_module("preprocessor").logger, "warning", lambda *_, **__: None):
            return super().run(rows, ids)

    def transform(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        preprocessor = self.preprocessor
        try:
            batch = type(preprocessor).batched_preprocess(
                preprocessor, columns_of([row]), strict=True, ignore_max_length_error=True
            )
        except AssertionError as error:
            if packages.raised_in(error).f_locals.get("messages") != []:
                raise
            raise ValueError(f"ms-swift finds no turn in its columns, {', '.join(map(repr, row))}") from error
        samples = [with_plain_videos(sample, self.streams) for sample in rows_of(batch)]
        if self._checks_tags:
            for sample in samples:
                require_media(sample)
        return samples or RowEvent(row_id, "dropped", INVALID, f"{type(preprocessor).__name__} filters it out")


def record_cut(original: Original, template: "Template", /, input_ids: list[int], *args: Any, **kwargs: Any) -> object:
    """Record a truncation, and refuse one inside a video: stock keeps its tokens, but not its markers and times."""
    result = original(template, input_ids, *args, **kwargs)
    kept, detail = result[0], f"{len(input_ids):,} tokens, and max_length is {template.max_length:,}"
    placeholders = set(template.placeholder_tokens)
    media = [at for at, token in enumerate(input_ids) if token in placeholders]
    if media and any("video" in name for part in args if isinstance(part, Mapping) for name in part):
        head, tail = input_ids[: media[-1] + 2], input_ids[max(media[0] - 1, 0) :]
        cuts_the_end = template.truncation_strategy == "right"
        if kept[: len(head)] != head if cuts_the_end else kept[-len(tail) :] != tail:
            raise CutsMediaError(f"{detail}. Raise it, or use fewer or smaller frames{fit_videos.advice(template)}")
        detail += fit_videos.advice(template)
    recording.current().cuts.append(detail)
    return result


def keep_few_logits(original: Original, trainer: "Trainer", /, inputs: dict[str, torch.Tensor]) -> object:
    """Keep `use_logits_to_keep` working with fillers. For a row with no label, ms-swift would compute every logit."""
    labels = inputs["labels"]
    if len(labels) == 1 or labels.dim() != 2:
        return original(trainer, inputs)
    fillers = (labels == IGNORED).all(dim=1)
    inputs["labels"] = labels = labels.clone()
    labels[:, -1].masked_fill_(fillers, 0)
    result = original(trainer, inputs)
    inputs["labels"][:, -1].masked_fill_(fillers, IGNORED)
    return result


def require_labels(template: "Template", hints: list[str]) -> None:
    """Make this template refuse rows with no label. `hints` will list the files that have no column of answers."""
    setattr(template, _HINTS, hints)


def check_labels(original: Original, template: "Template", /, *args: object, **kwargs: object) -> Any:
    """Encode a row, and refuse it if no token carries loss. ms-swift would silently train it with a loss of 0."""
    cuts = recording.current().cuts
    earlier_cuts, encoded = len(cuts), original(template, *args, **kwargs)
    if not hasattr(template, _HINTS) or template.task_type != "causal_lm" or not isinstance(encoded, Mapping):
        return encoded
    for name in _LABELS.get(template.mode, ()):
        if name in encoded and np.all(np.asarray(encoded[name]) == IGNORED):
            if cuts[earlier_cuts:]:
                raise NoLabelError(f"the length limit cuts off its whole answer ({cuts[-1]}). Raise max_length")
            raise NoLabelError(". ".join(["it has no answer to learn from", *getattr(template, _HINTS)]))
    return encoded

"""Runs LLaMA-Factory's tokenization a row at a time, to see which rows it drops or cuts."""

import copy
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainfeed.reading import recording
from trainfeed.reading.library_hooks import ReadingSession
from trainfeed.rows.notes import INVALID, OVER_LENGTH, Note
from trainfeed.rows.origins import ROW
from trainfeed.rows.outbox import Outbox
from trainfeed.rows.row_map import Outcome, Row, RowIds, RowMap, columns_of, rows_of
from trainfeed.rows.verdict import CutsMediaError, is_a_bad_row, judge
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original

_ENCODE = "_encode_data_example"


def without_limit(processor: Any, **changes: Any) -> Any:
    twin = copy.copy(processor)
    twin.data_args = copy.copy(processor.data_args)
    vars(twin.data_args).update(cutoff_len=sys.maxsize, **changes)
    vars(twin).pop(_ENCODE, None)
    return twin


class _FirstToken(int):
    """Carries a row's id through the packer."""

    row: int | None


class Tokenizing(RowMap):
    def __init__(self, session: ReadingSession, outbox: Outbox, processor: Any, lists_all_errors: bool) -> None:
        super().__init__(session, outbox)
        self.processor = processor
        self.media_root = processor.data_args.media_dir or ""
        self._lists_all_errors = lists_all_errors
        kind = type(processor).__name__
        self._packs, self._mixes_rows = kind.startswith("Packed"), kind.startswith("Feedback")
        self._limits_the_sum = kind.startswith("Unsupervised")

    def excuse(self, row_id: int | None, error: Exception) -> Note | None:
        skips = self._lists_all_errors or is_a_bad_row(error)
        return judge(row_id, "dropped", error) if skips else None

    def transform(self, row: Row, row_id: int | None) -> list[Row] | Note:
        encoded: list[Any] = []
        if row.get("_videos"):
            row["_videos"] = list(map(self._found, row["_videos"]))

        def encode(original: Original, /, **fields: Any) -> Any:
            encoded.append(original(**fields))
            self._check_length(encoded[0], fields)
            return encoded[0]

        with patching.wrapped(self.processor, _ENCODE, encode), self._quiet():
            samples = rows_of(self.processor.preprocess_dataset(columns_of([row])))
        if not samples and encoded:
            return Note(row_id, "dropped", OVER_LENGTH, f"{len(encoded[0][0]):,} tokens do not fit a pack")
        if not samples:
            return Note(row_id, "dropped", INVALID, "its turns do not alternate, or an answer is missing")
        return [{"row": row, "encoded": encoded[0]}] if self._packs or self._mixes_rows else samples

    def _found(self, video: Any) -> Any:
        """A video that was missing when the cached conversion ran still lacks its `media_dir`."""
        is_lost = isinstance(video, str) and not os.path.isfile(video)
        return path if is_lost and os.path.isfile(path := os.path.join(self.media_root, video)) else video

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Its warnings speak of a whole batch, and would come for each row."""
        with patching.replaced(logging.getLogger(type(self.processor).__module__), "disabled", True):
            yield

    def _check_length(self, encoded: Any, fields: dict[str, Any]) -> None:
        limit = self.processor.data_args.cutoff_len
        lengths = [len(part) for part in encoded if isinstance(part, list)]
        if (sum(lengths) if self._limits_the_sum else max(lengths)) < limit:
            return
        whole = getattr(without_limit(self.processor), _ENCODE)(**fields)
        if whole == encoded:
            return
        detail = f"{max(len(part) for part in whole if isinstance(part, list)):,} tokens, and cutoff_len is {limit:,}"
        if self._media_tokens(whole[0]) != self._media_tokens(encoded[0]):
            raise CutsMediaError(f"{detail}. Raise it, or use fewer or smaller frames")
        recording.current().cuts.append(detail)

    def _media_tokens(self, ids: list[int]) -> int:
        plugin, tokenizer = self.processor.template.mm_plugin, self.processor.tokenizer
        names = [name for name in (plugin.image_token, plugin.video_token, plugin.audio_token) if name]
        # Some plugins name a tag that they replace with other tokens; MiniCPM-V's is the unknown token.
        tokens = {tokenizer.convert_tokens_to_ids(name) for name in names}
        return sum(token in tokens for token in ids)

    def run(self, rows: list[Row], ids: RowIds) -> Outcome:
        outcome = super().run(rows, ids)
        if outcome.samples and (self._packs or self._mixes_rows):
            together = self._packed if self._packs else self._mixed
            with recording.record(self.purpose):
                outcome.samples = together(outcome.samples, columns_of([kept["row"] for kept in outcome.samples]))
        return outcome

    def _mixed(self, kept: list[Row], batch: Any) -> list[Row]:
        """KTO pairs each prompt with its neighbour's answer."""
        samples = rows_of(self.processor.preprocess_dataset(batch))
        return [{**sample, ROW: source[ROW]} for sample, source in zip(samples, kept, strict=True)]

    def _packed(self, kept: list[Row], batch: Any) -> list[Row]:
        waiting = iter(kept)

        def recall(original: Original, /, **fields: Any) -> Any:
            source = next(waiting)
            ids, labels = source["encoded"]
            first = _FirstToken(ids[0])
            first.row = source[ROW]
            return [first, *ids[1:]], labels

        with patching.wrapped(self.processor, _ENCODE, recall):
            packs = rows_of(self.processor.preprocess_dataset(batch))
        for pack in packs:
            pack[ROW] = [token.row for token in pack["input_ids"] if type(token) is _FirstToken]
            pack["input_ids"] = list(map(int, pack["input_ids"]))
        return packs

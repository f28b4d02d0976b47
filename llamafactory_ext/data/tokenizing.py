"""Runs LLaMA-Factory's tokenization a row at a time, to see which rows it drops or cuts."""

import logging
import os
from typing import TYPE_CHECKING

from llamafactory_ext.data.converting import REMARKS, Remarks
from llamafactory_ext.video import fit_videos
from llamafactory_ext.video.fit_videos import ENCODE, Encoded, limited_length, without_limit
from llamafactory_ext.video.media_hooks import PACK, with_frame_lists
from trainfeed.errors import DataError
from trainfeed.loader.fillers import IGNORED
from trainfeed.reading import media_files, recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import row_errors, video_names
from trainfeed.rows.events import INVALID, OVER_LENGTH, EventQueue, RowEvent, take_events
from trainfeed.rows.preprocessing.row_map import Columns, Outcome, Row, RowIds, RowMap, columns_of, rows_of
from trainfeed.rows.row_errors import CutsMediaError, MediaFolder, NoLabelError, TagError
from trainfeed.rows.row_ids import ROW
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from llamafactory.data.processor import DatasetProcessor

_MAX_FAILED_FIRST_ROWS = 100
_MEDIA = ("_images", "_videos", "_audios")


class _FirstToken(int):
    """A row's first token, which carries the row's id and its share of the pack through the packer."""

    row: int | None
    share: list[int]


class Tokenizing(RowMap):
    """Tokenizes rows with LLaMA-Factory's processor, and records an event for each row that is dropped or cut."""

    trains_its_tokens = True

    def __init__(self, session: ReadingSession, event_queue: EventQueue, processor: "DatasetProcessor") -> None:
        super().__init__(session, event_queue)
        self.processor = processor
        self.media_root = processor.data_args.media_dir or ""
        self._unforeseen: list[str] = []  # the errors in a stream, until one of its rows has worked
        self._has_worked = False
        self._streams = processor.data_args.streaming
        kind = type(processor).__name__
        self._packs, self._mixes_rows = kind.startswith("Packed"), kind.startswith("Feedback")
        # Where an encoded row has labels that carry loss. Those of a prompt to generate from are only a reference.
        self._labels_at = (1, 3) if kind.startswith("Pairwise") else () if kind.startswith("Unsupervised") else (1,)
        self._fits_videos = session.settings.fit_videos

    def event_if_skippable(self, row_id: int | None, error: Exception) -> RowEvent | None:
        if row_errors.ends_the_run(error):
            return None
        event = row_errors.event_for_error(row_id, "dropped", error, MediaFolder("media_dir", self.media_root))
        if self._streams and not self._has_worked and not row_errors.is_a_bad_row(error):
            self._unforeseen.append(event.detail)
        return event

    def transform(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        remarks: Remarks | None = row.pop(REMARKS, None)
        if remarks and remarks["flaw"]:
            if self._streams and not self._has_worked:
                self._unforeseen.append(remarks["flaw"])
            return RowEvent(row_id, "dropped", INVALID, remarks["flaw"], bad=remarks["crashes"])
        for name in _MEDIA:
            if row.get(name):
                row[name] = self._found(row[name])
        try:
            return self._tokenized(row, row_id)
        except TagError as error:
            if remarks and remarks["unread"]:
                raise TagError(f"{error}. {remarks['unread']}") from error
            raise

    def _tokenized(self, row: Row, row_id: int | None) -> list[Row] | RowEvent:
        encoded: list[Encoded] = []

        def encode(original: Original, /, **fields: object) -> Encoded:
            if self._fits_videos and fields["videos"]:
                encoded.append(self._fitted(fields))
            else:
                fields = with_frame_lists(fields)
                encoded.append(original(**fields))
                self._check_length(encoded[0], fields)
            return encoded[0]

        logger = logging.getLogger(type(self.processor).__module__)  # its warnings would be repeated for each row
        with patching.wrapped(self.processor, ENCODE, encode), patching.replaced(logger, "disabled", True):
            samples = rows_of(self.processor.preprocess_dataset(columns_of([row])))
        if not samples and encoded:
            return RowEvent(row_id, "dropped", OVER_LENGTH, f"{len(encoded[0][0]):,} tokens do not fit a pack")
        if not samples:
            return RowEvent(row_id, "dropped", INVALID, "its turns do not alternate, or an answer is missing")
        return [{"row": row, "encoded": encoded[0]}] if self._packs or self._mixes_rows else samples

    def _fitted(self, fields: Row) -> Encoded:
        if not self._mixes_rows:
            return fit_videos.encode(self.processor, fields)
        with recording.count_only():  # only to check that it can be fitted: its fit depends on its neighbour
            return fit_videos.encode(self.processor, {**fields, "videos": list(fields["videos"])})

    def _found(self, media: object) -> object:
        """Add `media_dir` to paths. The conversion adds it only to plain files that existed at that time."""
        if isinstance(media, list):
            return [self._found(each) for each in media]
        if not isinstance(media, str):
            return media
        frames = video_names.restore_frames(media)
        if isinstance(frames, list):
            return video_names.frames_as_text([self._found_file(frame) for frame in frames])
        return self._found_file(media)

    def _found_file(self, path: str) -> str:
        if os.path.isfile(path):
            return path
        return os.path.join(self.media_root, path) if media_files.is_under(self.media_root, path) else path

    def _check_length(self, encoded: Encoded, fields: Row) -> None:
        limit = self.processor.data_args.cutoff_len
        if limited_length(self.processor, encoded) < limit:
            return
        uncut = getattr(without_limit(self.processor), ENCODE)(**fields)
        if uncut == encoded:
            return
        detail = f"{max(len(part) for part in uncut if isinstance(part, list)):,} tokens, and cutoff_len is {limit:,}"
        advice = fit_videos.advice(self.processor, fields)
        if self._media_tokens(uncut[0]) != self._media_tokens(encoded[0]):
            raise CutsMediaError(f"{detail}. Raise it, or use fewer or smaller frames{advice}")
        if any(all(label == IGNORED for label in encoded[at]) for at in self._labels_at):
            raise NoLabelError(f"the length limit cuts off its whole answer ({detail}). Raise cutoff_len")
        recording.current().cuts.append(detail + advice)

    def _media_tokens(self, ids: list[int]) -> int:
        plugin, tokenizer = self.processor.template.mm_plugin, self.processor.tokenizer
        names = [name for name in (plugin.image_token, plugin.video_token, plugin.audio_token) if name]
        # Some plugins name a tag that they replace with other tokens; MiniCPM-V's is the unknown token.
        tokens = {tokenizer.convert_tokens_to_ids(name) for name in names}
        return sum(token in tokens for token in ids)

    def run(self, rows: list[Row], ids: RowIds) -> Outcome:
        outcome = super().run(rows, ids)
        if self._streams:
            self._refuse_an_unusable_stream(outcome, len(rows))
        if outcome.samples and (self._packs or self._mixes_rows):
            kept, batch = outcome.samples, columns_of([one["row"] for one in outcome.samples])
            with self.recording_into(outcome):
                outcome.samples = self._packed(kept, batch) if self._packs else self._mixed(kept, batch, outcome.events)
        return outcome

    def _refuse_an_unusable_stream(self, outcome: Outcome, rows: int) -> None:
        """Stop if a stream's first rows all fail, as with a wrong config. Otherwise all of it would be read first."""
        self._has_worked |= bool(outcome.samples)
        failed = len(self._unforeseen)
        is_whole_stream = 1 < rows == failed < self.processor.data_args.preprocessing_batch_size
        if not self._has_worked and (failed >= _MAX_FAILED_FIRST_ROWS or is_whole_stream):
            raise DataError(f"None of the stream's first {failed:,} rows can be used. The first: {self._unforeseen[0]}")

    def _mixed(self, kept: list[Row], batch: Columns, events: list[RowEvent]) -> list[Row]:
        """Encode KTO's rows, which pair each prompt with a neighbour's answer. Fits and cuts are added to `events`."""
        waiting = iter(kept)

        def encode(original: Original, /, **fields: object) -> Encoded:
            row_id = next(waiting)[ROW]
            if not (self._fits_videos and fields["videos"]):
                return original(**with_frame_lists(fields))
            encoded = fit_videos.encode_for_kto(self.processor, fields)
            events.extend(event for event in take_events(row_id, recording.current()) if event.reason == OVER_LENGTH)
            return encoded

        with patching.wrapped(self.processor, ENCODE, encode):
            samples = rows_of(self.processor.preprocess_dataset(batch))
        return [{**sample, ROW: source[ROW]} for sample, source in zip(samples, kept, strict=True)]

    def _packed(self, kept: list[Row], batch: Columns) -> list[Row]:
        waiting = iter(kept)

        def recall(original: Original, /, **fields: object) -> Encoded:
            source = next(waiting)
            ids, labels = source["encoded"]
            first = _FirstToken(ids[0])
            first.row = source[ROW]
            first.share = [len(ids), *(len(source["row"].get(name) or ()) for name in _MEDIA)]
            return [first, *ids[1:]], labels

        with patching.wrapped(self.processor, ENCODE, recall):
            packs = rows_of(self.processor.preprocess_dataset(batch))
        for pack in packs:
            firsts = [token for token in pack["input_ids"] if type(token) is _FirstToken]
            pack[ROW], pack[PACK] = [first.row for first in firsts], [first.share for first in firsts]
            pack["input_ids"] = list(map(int, pack["input_ids"]))
        return packs

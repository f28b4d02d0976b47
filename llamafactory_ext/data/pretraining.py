"""Tokenizes and packs pre-training text. Stock packing drops the remainder of every map batch."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llamafactory_ext.video.fit_videos import without_limit
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import OVER_LENGTH, Action, EventQueue, RowEvent
from trainfeed.rows.preprocessing.row_map import Columns, Outcome, Row, RowIds, RowMap, columns_of, rows_of
from trainfeed.rows.row_ids import ROW

if TYPE_CHECKING:
    from llamafactory.data.processor import PretrainDatasetProcessor
    from transformers import PreTrainedTokenizerBase

PACKING_TAIL = "the remainder of a packing batch"


def _first_token(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return [tokenizer.bos_token_id] if getattr(tokenizer, "add_bos_token", False) else []


class Pretraining(RowMap):
    """Tokenizes pre-training rows. With `keeps_tail`, a sized dataset stays as documents, for `Packer` to pack."""

    def __init__(self, session: ReadingSession, event_queue: EventQueue, processor: "PretrainDatasetProcessor") -> None:
        super().__init__(session, event_queue)
        self.processor = processor
        self.keeps_tail = session.settings.keep_packing_tail and bool(processor.data_args.packing)

    def run(self, rows: list[Row], ids: RowIds) -> Outcome:
        self.beat(ids, ids[0])
        if self.keeps_tail:
            pairs = zip(self._documents(rows), ids, strict=True)
            documents = [{"input_ids": tokens, ROW: row} for tokens, row in pairs]
            # A stream's last batch looks the same as the others, so each ends in a short block.
            return Outcome(Packer(self.processor, len(rows)).pack(documents) if self.streams else documents)
        samples = rows_of(self.processor.preprocess_dataset(columns_of(rows)))
        if self.processor.data_args.packing:
            return self._stock_blocks(rows, ids, samples)
        return self._unpacked(rows, ids, samples)

    def _documents(self, rows: list[Row]) -> list[list[int]]:
        start = len(_first_token(self.processor.tokenizer))
        encoded = without_limit(self.processor, packing=False).preprocess_dataset(columns_of(rows))
        return [tokens[start:] for tokens in encoded["input_ids"]]

    def _unpacked(self, rows: list[Row], ids: RowIds, samples: list[Row]) -> Outcome:
        outcome, limit = Outcome(), self.processor.data_args.cutoff_len
        for row, row_id, sample in zip(rows, ids, samples, strict=True):
            outcome.samples.append({**sample, ROW: row_id})
            if len(sample["input_ids"]) >= limit:
                length = len(self._documents([row])[0]) + len(_first_token(self.processor.tokenizer))
                if length > limit:
                    detail = f"{length:,} tokens, and cutoff_len is {limit:,}"
                    outcome.events.append(RowEvent(row_id, "cut", OVER_LENGTH, detail))
        return outcome

    def _stock_blocks(self, rows: list[Row], ids: RowIds, blocks: list[Row]) -> Outcome:
        outcome, size = Outcome([{**block, ROW: []} for block in blocks]), self.processor.data_args.cutoff_len
        ends = itertools.accumulate(map(len, self._documents(rows)), initial=0)
        for row_id, (start, end) in zip(ids, itertools.pairwise(ends), strict=True):
            for block in outcome.samples[start // size : (end - 1) // size + 1]:
                block[ROW].append(row_id)
            if (lost := end - max(start, len(blocks) * size)) > 0:
                detail = f"{lost:,} tokens are lost, because keep_packing_tail is off"
                action: Action = "dropped" if lost == end - start else "cut"
                outcome.events.append(RowEvent(row_id, action, PACKING_TAIL, detail))
        return outcome


class Packer:
    """Cuts documents, in order, into blocks. It holds back less than two blocks between calls."""

    def __init__(self, processor: "PretrainDatasetProcessor", documents: int) -> None:
        # Stock writes BOS over each block's first token. Here it is put in front.
        self._first = _first_token(processor.tokenizer)
        self._room = processor.data_args.cutoff_len - len(self._first)
        self._left = documents
        self._tokens: list[int] = []
        self._rows: RowIds = []  # the row of each token

    def __call__(self, batch: Mapping[str, Any]) -> Columns:
        return columns_of(self.pack(rows_of(batch))) or {"input_ids": [], "attention_mask": [], ROW: []}

    def pack(self, documents: list[Row]) -> list[Row]:
        """Add documents, and return the blocks that are ready. After the last document, return all the rest."""
        for document in documents:
            self._tokens += document["input_ids"]
            self._rows += [document[ROW]] * len(document["input_ids"])
        self._left -= len(documents)
        blocks, start = [], 0
        while (rest := len(self._tokens) - start) > (self._room + 1 if self._left else 0):
            # A block of one token has nothing to predict, so the one before it gives up a token.
            stop = start + (self._room - 1 if rest == self._room + 1 > 2 and not self._first else self._room)
            tokens = self._first + self._tokens[start:stop]
            rows = list(dict.fromkeys(self._rows[start:stop]))
            blocks.append({"input_ids": tokens, "attention_mask": [1] * len(tokens), ROW: rows})
            start = stop
        del self._tokens[:start], self._rows[:start]
        return blocks

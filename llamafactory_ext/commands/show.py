"""Runs LLaMA-Factory's encoding and collator on one row at a time, for `trainfeed show`."""

import math
from pathlib import Path

from transformers import DataCollatorForLanguageModeling

from llamafactory_ext.commands import preflight
from llamafactory_ext.data.converting import REMARKS
from llamafactory_ext.data.pretraining import Pretraining
from llamafactory_ext.data.tokenizing import Tokenizing
from llamafactory_ext.video.fit_videos import without_limit
from trainfeed.commands.show.encoder import KINDS, Encoded, Encoder, Reading, RowContents, Split
from trainfeed.commands.show.text import size_of
from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch, Collate
from trainfeed.reading import recording
from trainfeed.rows.events import take_events
from trainfeed.rows.preprocessing.row_map import Row, RowFailure, RowMap
from trainfeed.rows.row_errors import event_for_error, is_a_bad_row
from trainfeed.rows.row_ids import ROW
from trainfeed.runtime import packages, patching
from trainfeed.runtime.console import count
from trainfeed.video.convert import Size
from trainfeed.video.sources import places

_COLLATORS = {"rm": "PairwiseDataCollatorWithPadding", "kto": "KTODataCollatorWithPadding"}
_ROUNDING = 32  # pixels: the largest side of a token


class LlamaFactoryEncoder(Encoder):
    """Loads a config's rows without tokenizing them, and encodes any one of them."""

    def __init__(self, path: Path, overrides: list[str], folder: str) -> None:
        self._setup = setup = preflight.LlamaFactorySetup(path, overrides, True, folder)
        self.session, self.tokenizer, self.processor = setup.session, setup.tools["tokenizer"], setup.tools["processor"]
        loader, provenance = packages.module("llamafactory.data.loader"), self.session.framework.provenance
        with patching.replaced(loader, "_get_preprocessed_dataset", lambda rows, *_, **__: rows):
            datasets = setup.datasets()
        self.splits = []
        for name, dataset in datasets.items():
            rows = provenance.take_ids(dataset, name == "train")
            self.splits.append(Split(rows, provenance.row_ids_of(rows, name == "train"), name == "train"))

        self._row_map = self._new_row_map()
        self._collator = self._new_collator()
        plugin = setup.template.mm_plugin
        tokens = {kind: token for kind in KINDS if (token := getattr(plugin, f"{kind}_token"))}
        self.placeholders = {self.tokenizer.convert_tokens_to_ids(token): str(kind) for kind, token in tokens.items()}
        self.has_pairs = setup.stage == "rm"
        self.has_token_loss = setup.finetuning_args.stage not in ("rm", "ppo")
        self.remarks = []
        if setup.from_disk:
            self.remarks.append("The tokens are those that tokenized_path holds, as in training.")
        elif setup.data_args.packing and setup.stage in ("pt", "sft"):
            self.remarks.append("Training packs rows together. Here each is shown alone.")
        if setup.streams:
            self.remarks.append("Training streams this data, and so may hold out or leave out other rows than here.")

    def _new_row_map(self) -> RowMap:
        setup, event_queue = self._setup, self.session.framework.provenance.event_queue
        stock = packages.module("llamafactory.data.loader")._get_dataset_processor(
            setup.data_args, setup.stage, setup.template, self.tokenizer, self.processor
        )
        if setup.stage != "pt":
            return Tokenizing(self.session, event_queue, stock)
        unlimited = without_limit(stock, packing=False) if setup.data_args.packing else stock
        return Pretraining(self.session, event_queue, unlimited)

    def _new_collator(self) -> Collate:
        """Return a collator that needs no model. SFT's own adds only packs' masks, and the model only position ids."""
        if self._setup.stage == "pt":
            return DataCollatorForLanguageModeling(self.tokenizer, mlm=False)
        name = _COLLATORS.get(self._setup.stage, "MultiModalDataCollatorForSeq2Seq")
        kind = packages.require(packages.module("llamafactory.data.collator"), name)
        return kind(template=self._setup.template, **self._setup.tools)

    def contents(self, row: Row) -> RowContents:
        prefix = "" if self._setup.from_disk else "_"
        turns = [*(row.get("_prompt") or ()), *(row.get("_response") or ())]
        if row.get(REMARKS, {}).get("flaw"):  # the conversion has put the start of the row in place of its turns
            turns = [{**turns[0], "role": "row"}]
        return RowContents(turns, {kind: row.get(f"{prefix}{kind}s") or () for kind in KINDS})

    def encode(self, row: Row, row_id: int) -> Encoded:
        encoded = Encoded([row]) if self._setup.from_disk else self._tokenized(row, row_id)
        if recording.current().purpose == "count":  # no collator will follow, and only that opens some media
            try:
                for sample in encoded.samples:
                    self._setup.read_media(sample, self._setup.from_disk)
            except Exception as error:
                if not is_a_bad_row(error):
                    raise self._failure(row_id, places.without_secrets(repr(error))) from error
                return Encoded(events=[event_for_error(row_id, "skipped", error)])
            encoded.events += take_events(row_id, recording.current())
        return encoded

    def _tokenized(self, row: Row, row_id: int) -> Encoded:
        try:
            outcome = self._row_map.run([row], [row_id])
        except RowFailure as failure:
            raise self._failure(row_id, failure.args[1]) from failure
        for sample in outcome.samples:
            del sample[ROW]
        return Encoded(list(map(_unpadded, outcome.samples)), outcome.events)

    def _failure(self, row_id: int, cause: str) -> DataError:
        return DataError(f"Cannot preprocess {self.session.framework.provenance.catalog.name(row_id)}: {cause}")

    def collate(self, sample: Row) -> Batch:
        batch = dict(self._collator([dict(sample)]))
        if not sample.get("images"):
            batch.pop("pixel_values", None)  # a blank image that keeps the ranks in step, and is masked
        return batch

    def limits(self, row: Row, reading: Reading, size: Size) -> list[str]:
        return [self._limit_of_frames(reading), self._limit_of_size(reading.segment.index.picture.size, size)]

    def _limit_of_frames(self, reading: Reading) -> str:
        index, taken, args = reading.segment.index, len(reading.frames), self._setup.model_args
        rate, by_rate = f"video_fps: {args.video_fps:g}", max(math.floor(float(index.duration) * args.video_fps), 1)
        if taken == by_rate:
            return f"Frames: set by {rate}."
        if taken == len(index) < by_rate:
            return f"Frames: all that it has. {rate} would take {by_rate:,}."
        if taken == args.video_maxlen < by_rate:
            return f"Frames: limited by video_maxlen: {taken}. {rate} would take {by_rate:,}."
        return f"Frames: the template's own rule takes {count(taken, 'frame')}."

    def _limit_of_size(self, source: Size, size: Size) -> str:
        args, area = self._setup.model_args, source[0] * source[1]
        if area > args.video_max_pixels:
            area, cause = args.video_max_pixels, f"limited by video_max_pixels: {args.video_max_pixels}"
        elif area < args.video_min_pixels:
            area, cause = args.video_min_pixels, f"raised by video_min_pixels: {args.video_min_pixels}"
        else:
            cause = f"within video_max_pixels: {args.video_max_pixels}"
        scale = math.sqrt(area / (source[0] * source[1]))
        asked = int(source[0] * scale), int(source[1] * scale)
        if asked == size:
            return f"Size: {cause}."
        if all(abs(one - other) <= _ROUNDING // 2 for one, other in zip(asked, size, strict=True)):
            return f"Size: {cause}, then rounded by the model's processor."
        return f"Size: {cause}, at {size_of(asked)}. The model's processor decides the final size."


def _unpadded(sample: Row) -> Row:
    """Remove the padding from a pack of one row. It reaches to `cutoff_len`, and its position ids are 0."""
    if "position_ids" not in sample:
        return sample
    length = max(sample["position_ids"]) + 1
    cut = {name: sample[name][:length] for name in ("input_ids", "attention_mask", "labels")}
    return {**cut, **{name: sample[name] for name in ("images", "videos", "audios")}}

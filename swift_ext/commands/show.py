"""Runs ms-swift's encoding and collator on one row at a time, for `trainfeed show`."""

import contextlib
import copy
from pathlib import Path

from swift_ext.commands import preflight, video_limits
from swift_ext.data.preprocessing import event_of
from swift_ext.modules import swift_module
from trainfeed.commands.show.encoder import KINDS, BatchContents, Encoded, Encoder, Split
from trainfeed.commands.show.readings import Reading
from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch
from trainfeed.reading import recording
from trainfeed.rows.events import Action, take_events
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import ends_the_run
from trainfeed.runtime import patching
from trainfeed.video.convert import Size
from trainfeed.video.sources import places


def load(path: Path, overrides: list[str], folder: str) -> Encoder:
    """Load a config's rows without encoding them, and return their encoder."""
    return _SwiftEncoder(preflight.set_up(path, overrides, True, folder))


class _SwiftEncoder(Encoder):
    def __init__(self, setup: preflight.SwiftSetup) -> None:
        self.session, pipeline, provenance = setup.session, setup.pipeline, setup.session.framework.provenance
        with patching.Patches() as patches:
            patches.replace(pipeline, "_encode_dataset", lambda train, evaluation, **_: [train, evaluation])
            patches.replace(pipeline, "_post_process_datasets", lambda datasets: datasets)
            train, evaluation = setup.datasets()
        self.splits = [
            Split(rows, provenance.row_ids_of(rows, is_trained), is_trained)
            for rows, is_trained in ((train, True), (evaluation, False))
            if rows is not None
        ]

        args, self._template = pipeline.args, pipeline.template
        self._template.padding_free = False  # it would join the halves of a pair
        self._action: Action = "skipped" if args.lazy_tokenize else "dropped"
        self.tokenizer, self.processor = self._template.tokenizer, self._template.processor
        tokens = [token for token in self._template.placeholder_tokens if token is not None]
        self.placeholders = {token: self.tokenizer.decode([token]) if token >= 0 else "" for token in tokens}
        generates = preflight.generates_answers(setup.given)
        self.has_pairs = self._template.mode == "rlhf"
        self.has_token_loss = args.task_type == "causal_lm" and not generates
        self.remarks = []
        if args.packing:
            self.remarks.append("Training packs rows together. Here each is shown alone.")
        if setup.is_on("streaming"):
            self.remarks.append("Training streams this data, and so may hold out or leave out other rows than here.")
        if setup.is_on("strict"):
            self.remarks.append("Training will stop at the first row that fails, because strict is true.")
        if generates:
            self.remarks.append("Training generates answers of its own. Rows are shown as `swift sft` encodes them.")

    def contents(self, row: Row) -> BatchContents:
        """Return a row's turns and media, including media inside turns and those of a pair's rejected half."""
        media = {kind: list(row.get(f"{kind}s") or ()) for kind in KINDS}
        with contextlib.suppress(Exception):  # `encode` reports a bad row
            inputs = swift_module("template").TemplateInputs.from_dict(copy.deepcopy(row))
            for kind in KINDS:
                chosen, *rejected = (getattr(half, f"{kind}s") for half in [inputs.chosen, *_rejected(inputs)])
                media[kind] = [*chosen, *(one for own in rejected if own != chosen for one in own)]
        return BatchContents(row.get("messages") or (), media)

    def encode(self, row: Row, row_id: int) -> Encoded:
        try:
            encoded = self._template.encode(row, return_length=True)
        except Exception as error:
            take_events(None, recording.current())  # discard them: the row is not trained
            if ends_the_run(error):
                name = self.session.framework.provenance.catalog.name(row_id)
                raise DataError(f"Cannot load {name}: {places.scrubbed(repr(error))}") from error
            return Encoded(events=[event_of(row_id, self._action, error)])
        return Encoded(encoded if isinstance(encoded, list) else [encoded], take_events(row_id, recording.current()))

    def collate(self, sample: Row) -> Batch:
        return self._template.data_collator([sample])

    def limits(self, row: Row, reading: Reading, size: Size) -> list[str]:
        return video_limits.describe(self._template, row, reading, size)


def _rejected(inputs: object) -> list[object]:
    half = getattr(inputs, "rejected", None)
    return [] if half is None else [half]

"""Runs ms-swift's encoding and collator on one row at a time, for `trainfeed show`."""

import contextlib
import copy
import json
import math
import os
from pathlib import Path
from types import ModuleType

from swift_ext.commands import preflight
from swift_ext.data.preprocessing import event_of
from swift_ext.modules import swift_module
from trainfeed.commands.show.encoder import KINDS, Encoded, Encoder, Reading, RowContents, Split
from trainfeed.commands.show.text import quoted
from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch
from trainfeed.monitor.facts import video_variables
from trainfeed.reading import recording
from trainfeed.rows.events import Action, take_events
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import ends_the_run
from trainfeed.runtime import packages, patching
from trainfeed.video.convert import Size
from trainfeed.video.sources import places

_ROWS_FRAMES = ("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end")
_ROWS_SIZE = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")
_SHARE_OF_SEQUENCE = 0.9  # of MODEL_SEQ_LEN, for one video
_OVER_THE_LEAST = 1.05  # the maximum of pixels is at least this many times the minimum


class SwiftEncoder(Encoder):
    """Loads a config's rows without encoding them, and encodes any one of them."""

    def __init__(self, path: Path, overrides: list[str], folder: str) -> None:
        setup = preflight.set_up(path, overrides, True, folder)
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

    def contents(self, row: Row) -> RowContents:
        """Return a row's turns and media, including media inside turns and those of a pair's rejected half."""
        media = {kind: list(row.get(f"{kind}s") or ()) for kind in KINDS}
        with contextlib.suppress(Exception):  # `encode` reports a bad row
            inputs = swift_module("template").TemplateInputs.from_dict(copy.deepcopy(row))
            halves = [inputs.chosen] if getattr(inputs, "rejected", None) is None else [inputs.chosen, inputs.rejected]
            for kind in KINDS:
                chosen, *rejected = (getattr(half, f"{kind}s") for half in halves)
                media[kind] = [*chosen, *(one for own in rejected if own != chosen for one in own)]
        return RowContents(row.get("messages") or (), media)

    def encode(self, row: Row, row_id: int) -> Encoded:
        try:
            encoded = self._template.encode(row, return_length=True)
        except Exception as error:
            take_events(None, recording.current())  # discard them: the row is not trained
            if ends_the_run(error):
                name = self.session.framework.provenance.catalog.name(row_id)
                raise DataError(f"Cannot load {name}: {places.without_secrets(repr(error))}") from error
            return Encoded(events=[event_of(row_id, self._action, error)])
        return Encoded(encoded if isinstance(encoded, list) else [encoded], take_events(row_id, recording.current()))

    def collate(self, sample: Row) -> Batch:
        return self._template.data_collator([sample])

    def limits(self, row: Row, reading: Reading, size: Size) -> list[str]:
        """Return which variables set this video's frames and size. One is named only if it explains the result."""
        template, qwen = self._template, swift_module("qwen_templates")
        if not isinstance(template, qwen.Qwen2VLTemplate) or isinstance(template, qwen.Qwen2_5OmniTemplate):
            given = ", ".join(f"{name}={value}" for name, value in sorted(video_variables().items()))
            rule = f"Frames and size: by the rule of the {template.template_meta.template_type} template."
            return [quoted(f"{rule} These variables are set: {given}.") if given else rule]
        rules, own = packages.module("qwen_vl_utils.vision_process"), row.get("chat_template_kwargs") or {}
        # ms-swift tells qwen-vl-utils the size of a patch only from Qwen3-VL on.
        patch = template.processor.image_processor.patch_size if template.version == "v3" else 14
        return [
            f"Frames: {_by_the_row(own, _ROWS_FRAMES) or _frames(rules, reading)}.",
            f"Size: {_by_the_row(own, _ROWS_SIZE) or _size(rules, reading, size, patch * rules.SPATIAL_MERGE_SIZE)}.",
        ]


def _by_the_row(own: Row, names: tuple[str, ...]) -> str | None:
    given = {name: own[name] for name in names if own.get(name) is not None}
    return quoted(f"set with the row's chat_template_kwargs, {json.dumps(given, default=str)}") if given else None


def _frames(rules: ModuleType, reading: Reading) -> str:
    index, taken, step = reading.segment.index, len(reading.frames), rules.FRAME_FACTOR
    rate, by_rate = f"FPS={rules.FPS:g}", rules.floor_by_factor(len(index) / float(index.fps) * rules.FPS, step)
    if taken == by_rate:
        return f"set by {rate}"
    if taken == rules.floor_by_factor(rules.FPS_MAX_FRAMES, step) < by_rate:
        return f"limited by FPS_MAX_FRAMES={rules.FPS_MAX_FRAMES}. {rate} would take {by_rate:,}"
    if taken == rules.ceil_by_factor(rules.FPS_MIN_FRAMES, step) > by_rate:
        return f"raised by FPS_MIN_FRAMES={rules.FPS_MIN_FRAMES}. {rate} would take {by_rate:,}"
    if taken == rules.floor_by_factor(max(len(index), step), step):
        return f"all that it has, in groups of {step}. {rate} would take {by_rate:,}"
    return "by the rule of qwen-vl-utils"


def _size(rules: ModuleType, reading: Reading, size: Size, side: int) -> str:
    """Say which variable gave the frames their size. `side` is the side of a token, in pixels."""
    source, token = reading.segment.index.picture.size, side * side
    least, most = rules.VIDEO_MIN_TOKEN_NUM * token, rules.VIDEO_MAX_TOKEN_NUM * token
    share = rules.MODEL_SEQ_LEN * token * _SHARE_OF_SEQUENCE / len(reading.frames) * rules.FRAME_FACTOR
    cap = max(min(most, share), int(least * _OVER_THE_LEAST))
    if rules.smart_resize(*source, factor=side, min_pixels=least, max_pixels=cap) != size:
        return "by the rule of qwen-vl-utils"
    lower, upper = (_variable(bound, getattr(rules, f"VIDEO_{bound}_TOKEN_NUM"), token) for bound in ("MIN", "MAX"))
    rounded = rules.smart_resize(*source, factor=side, min_pixels=0, max_pixels=math.inf)
    if size == rounded:
        return f"within {upper}" + ("" if size == source else f", then rounded to a multiple of {side}")
    if math.prod(rounded) < least:
        return f"raised by {lower}"
    limit = upper if most <= share else f"MODEL_SEQ_LEN={rules.MODEL_SEQ_LEN}, which all its frames share"
    return f"limited by {limit}" if cap == min(most, share) else f"set by {lower}, which overrules {limit}"


def _variable(bound: str, tokens: int, token_pixels: int) -> str:
    """Name the variable of a bound. If the user set the older one, ms-swift computes the tokens from that."""
    name, older = f"VIDEO_{bound}_TOKEN_NUM={tokens}", f"VIDEO_{bound}_PIXELS"
    pixels = os.environ.get(older, "")
    return f"{older}={pixels} ({name})" if pixels.isdecimal() and int(pixels) // token_pixels == tokens else name

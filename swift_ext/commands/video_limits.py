"""Finds which ms-swift variable set a video's frames and size. One is named only if it explains the result."""

import json
import math
import os
from types import ModuleType
from typing import TYPE_CHECKING

from swift_ext.modules import swift_module
from trainfeed.commands.show.readings import Reading
from trainfeed.commands.show.wording import quoted
from trainfeed.monitor.facts import video_variables
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime import packages
from trainfeed.video.convert import Size

if TYPE_CHECKING:
    from swift.template import Template

_ROWS_FRAMES = ("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end")
_ROWS_SIZE = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")
_SHARE_OF_SEQUENCE = 0.9  # of MODEL_SEQ_LEN, for one video
_OVER_THE_LEAST = 1.05  # the maximum of pixels is at least this many times the minimum


def describe(template: "Template", row: Row, reading: Reading, size: Size) -> list[str]:
    """Return the lines that say which settings gave this video its frames and their size."""
    qwen = swift_module("qwen_templates")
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

"""Lists the frameworks' own limits that a checkpoint may store, and the values that each may have.

A name in capitals is an environment variable. Any other is an argument of the framework.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from trainfeed.settings import parse_boolean

Limits = dict[str, Any]
Parse = Callable[[Any], object]  # returns the value, or raises ValueError with a description of what is valid
LLAMAFACTORY, SWIFT = "LLaMA-Factory", "ms-swift"
_NO_LIMIT = 2**53


def _number(kind: type, least: float, most: float) -> Parse:
    def parse(value: Any) -> object:
        with contextlib.suppress(ValueError):
            if least <= (number := float(str(value))) <= most and kind(number) == number:
                return kind(number)
        raise ValueError(f"a {'whole number' if kind is int else 'number'} from {least:,} to {most:,}")

    return parse


def _downsample_mode(value: Any) -> object:
    if value not in ("4x", "16x"):
        raise ValueError("4x or 16x")
    return value


# An upper limit can be of any size, since the video itself is one too. The others make work, so their bounds are tight.
_CAP, _RATE = _number(int, 1, _NO_LIMIT), _number(float, 0.00001, 100_000)
_PIXELS, _AMOUNT, _HERTZ = _number(int, 0, 4096**2), _number(int, 0, 16_384), _number(int, 1, 384_000)


def _table(*groups: tuple[Parse, str]) -> dict[str, Parse]:
    return {name: parse for parse, names in groups for name in names.split()}


ALLOWED = {
    LLAMAFACTORY: _table(
        (_RATE, "video_fps"),
        (_CAP, "video_maxlen video_max_pixels image_max_pixels cutoff_len"),
        (_PIXELS, "video_min_pixels image_min_pixels"),
        (_HERTZ, "audio_sampling_rate"),
        (parse_boolean, "use_audio_in_video crop_to_patches image_do_pan_and_scan"),
        (_downsample_mode, "DOWNSAMPLE_MODE"),
    ),
    SWIFT: _table(
        (_RATE, "FPS"),
        (_CAP, "FPS_MAX_FRAMES MAX_NUM_FRAMES VIDEO_MAX_PIXELS VIDEO_TOTAL_PIXELS VIDEO_MAX_TOKEN_NUM MODEL_SEQ_LEN"),
        (_CAP, "MAX_PIXELS IMAGE_MAX_TOKEN_NUM MAX_RATIO max_pixels max_length"),
        (_PIXELS, "VIDEO_MIN_PIXELS MIN_PIXELS"),
        (_AMOUNT, "FPS_MIN_FRAMES FRAME_FACTOR NFRAMES NUM_FRAMES VIDEO_SEGMENTS STACK_FRAMES"),
        (_AMOUNT, "VIDEO_MIN_TOKEN_NUM IMAGE_MIN_TOKEN_NUM IMAGE_FACTOR SPATIAL_MERGE_SIZE INPUT_SIZE"),
        (_AMOUNT, "MAX_NUM VIDEO_MAX_NUM MAX_SLICE_NUMS VIDEO_MAX_SLICE_NUMS MAX_PARTITION"),
        (_HERTZ, "SAMPLING_RATE"),
        (parse_boolean, "USE_AUDIO_IN_VIDEO"),
        (_downsample_mode, "DOWNSAMPLE_MODE"),
    ),
}
# LLaMA-Factory's name and ms-swift's, for the limits that both have.
_SAME = (
    ("video_fps", "FPS"),
    ("video_maxlen", "FPS_MAX_FRAMES"),
    ("video_max_pixels", "VIDEO_MAX_PIXELS"),
    ("video_min_pixels", "VIDEO_MIN_PIXELS"),
    ("image_max_pixels", "MAX_PIXELS"),
    ("image_min_pixels", "MIN_PIXELS"),
    ("use_audio_in_video", "USE_AUDIO_IN_VIDEO"),
    ("cutoff_len", "max_length"),
)


def in_force(framework: str, options: Mapping[str, object]) -> Limits:
    """Return the limits that a framework's arguments and the environment set. An invalid one is returned as it is."""
    found = {}
    for name, parse in ALLOWED.get(framework, {}).items():
        if (value := (os.environ if name.isupper() else options).get(name)) not in (None, ""):
            found[name] = value
            with contextlib.suppress(ValueError):
                found[name] = parse(min(float(str(value)), _NO_LIMIT) if parse is _CAP else value)
    return found


def name_in(framework: str, name: str) -> str | None:
    """Return a framework's name for a limit of either framework, or None if it has no such limit."""
    names = next((pair for pair in _SAME if name in pair), (name,))
    return next((own for own in names if own in ALLOWED.get(framework, {})), None)

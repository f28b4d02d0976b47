"""Encodes pictures as data URLs, each within its share of the page's bytes."""

import base64
import io
from dataclasses import dataclass

from PIL import Image

from trainfeed.video.convert import Pixels

_JPEG_QUALITY = 85
_MAX_SIDE = 1600
_SHRINK = 0.75
_LEAST_SIDE = 16
_BEST_PNG_RATIO = 20  # a larger picture is not worth trying


@dataclass(frozen=True)
class Embedded:
    """A picture as a data URL, and whether it was changed to fit."""

    address: str
    is_exact: bool
    is_smaller: bool


def embed(pixels: Pixels, most_bytes: int) -> Embedded:
    """Return the picture as an exact PNG if that fits in `most_bytes`, or else as a JPEG, shrunk until it fits."""
    whole = Image.fromarray(pixels)
    if pixels.size <= most_bytes * _BEST_PNG_RATIO and len(address := _address(whole, "png")) <= most_bytes:
        return Embedded(address, True, False)
    side = min(max(whole.size), _MAX_SIDE)
    while True:
        image = whole.copy()
        image.thumbnail((side, side))
        address = _address(image, "jpeg", quality=_JPEG_QUALITY, optimize=True)
        if len(address) <= most_bytes or side <= _LEAST_SIDE:
            return Embedded(address, False, image.size != whole.size)
        side = int(side * _SHRINK)


def _address(image: Image.Image, form: str, **options: object) -> str:
    data = io.BytesIO()
    image.save(data, form, **options)
    return f"data:image/{form};base64,{base64.b64encode(data.getvalue()).decode()}"

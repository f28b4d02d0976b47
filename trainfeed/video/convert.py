"""Converts a decoded frame to upright RGB pixels of the wanted size."""

import functools
import importlib.util
import struct
from dataclasses import dataclass
from typing import cast

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # height, width

_LIMITED, _FULL = 1, 2  # AVColorRange
_FCC, _BT601, _BT2020 = 4, 5, 9  # AVColorSpace
# swscale has no matrix for YCgCo, constant luminance and later spaces. PyAV 17 refuses them; earlier ones took these.
_NEAREST_MATRIX = {8: _BT601, 10: _BT2020, **dict.fromkeys(range(11, 18), _BT601)}
# From version 17, PyAV converts on every core unless told not to.
_ONE_THREAD = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}


@dataclass(frozen=True)
class Picture:
    """Describes how a video's frames are shown: the first one's upright size, and how to turn it upright."""

    height: int
    width: int
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Picture":
        """Read the size and orientation of a decoded frame."""
        try:
            matrix = frame.side_data.get("DISPLAYMATRIX")
        except ValueError:  # PyAV 16 and 17 cannot list side data of a kind that is newer than they are
            turns = round(frame.rotation / 90) % 4  # quarter turns, anticlockwise
            size = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
            return cls(*size, transposed=bool(turns % 2), flip_rows=turns in (1, 2), flip_columns=turns in (2, 3))
        if matrix is None:
            return cls(frame.height, frame.width)
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if abs(b) > abs(a):
            return cls(frame.width, frame.height, transposed=True, flip_rows=b < 0, flip_columns=c < 0)
        return cls(frame.height, frame.width, flip_rows=d < 0, flip_columns=a < 0)

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def is_turned(self) -> bool:
        """Return whether the frames must be rotated or flipped to be upright."""
        return self.transposed or self.flip_rows or self.flip_columns

    def upright(self, pixels: Pixels) -> Pixels:
        """Return the pixels, rotated and flipped as a player shows them."""
        if self.transposed:
            pixels = pixels.transpose(1, 0, 2)
        if self.flip_rows:
            pixels = pixels[::-1]
        if self.flip_columns:
            pixels = pixels[:, ::-1]
        return pixels


class Converter:
    """Converts frames to upright, resized RGB. It reuses its conversion contexts, so each thread needs its own."""

    def __init__(self, picture: Picture, size: Size) -> None:
        self._picture = picture
        self._size = size
        self._reformatters: dict[tuple[int, int], VideoReformatter] = {}

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        return resize(self._picture.upright(self._rgb(frame)), self._size)

    def _rgb(self, frame: av.VideoFrame) -> Pixels:
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        colour_range = frame.color_range or _implied_range(frame)
        colours = frame.colorspace, colour_range
        if colours not in self._reformatters:
            self._reformatters[colours] = VideoReformatter()
        rgb = self._reformatters[colours].reformat(
            frame,
            format="rgb24",
            src_color_range=colour_range,
            dst_color_range=_FULL,
            # RGB has no matrix, but PyAV 16 applies the source's only when the two differ.
            dst_colorspace=Colorspace.ITU709 if frame.colorspace == _FCC else Colorspace.FCC,
            **_ONE_THREAD,
        )
        return cast(Pixels, rgb.to_ndarray())


def _implied_range(frame: av.VideoFrame) -> int:
    return _FULL if frame.format.is_rgb or frame.format.name.startswith(("yuvj", "gray")) else _LIMITED


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Resize with antialiased bicubic, as both frameworks do. torch's uint8 kernel is much faster than Pillow."""
    if pixels.shape[:2] == size:
        return pixels
    pixels = np.ascontiguousarray(pixels)
    if not _has_torch():
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC))
    import torch

    channels_last = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels_last, size, mode="bicubic", antialias=True)
    result: Pixels = resized.permute(0, 2, 3, 1)[0].numpy()
    return result


@functools.cache
def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None

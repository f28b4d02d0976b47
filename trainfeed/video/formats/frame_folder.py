"""Reads a folder of pictures as a video. Indexing opens one picture, and reading opens only the requested ones."""

import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from natsort import natsorted, ns
from PIL import Image

from trainfeed.video.convert import Picture, Pixels, Size, resize
from trainfeed.video.index import Index, Ints
from trainfeed.video.segments import Segment, cut
from trainfeed.video.sources.fragments import Span
from trainfeed.video.sources.read_errors import cause_of, fault_of
from trainfeed.video.sources.source import Source
from trainfeed.video.sources.stored import BinaryFile, Identity, Stored, stamp_of
from trainfeed.video.track import MAX_FRAME_PIXELS

DEFAULT_FPS = 2.0  # what both frameworks assume of a list of frames, unless they are told otherwise
BACKEND = "pillow"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_DIGITS = re.compile(r"\d+")
_DECIMAL = re.compile(r"\D*((\d+)(?:\.\d+)?)\D*")


@dataclass
class _PlainFile(Stored):
    name: str

    def open(self) -> BinaryFile:
        return io.BufferedReader(io.FileIO(self.name))

    def identity(self) -> Identity:
        return os.path.abspath(self.name), *stamp_of(os.stat(self.name))


def is_picture(name: str) -> bool:
    """Return whether this names a picture that is not hidden. macOS archives have `._1.jpg` beside each `1.jpg`."""
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


@functools.lru_cache(maxsize=8)  # the segments of a long folder come one after another
def in_order(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the frames among a folder's files, in numeric order. Raise ValueError unless they form one series."""
    stems = {name: name.rpartition(".")[0] for name in names if is_picture(name)}
    if not stems:
        raise ValueError(f"it is a folder with no pictures directly in it ({', '.join(_SUFFIXES)})")
    numbered = {name: stem for name, stem in stems.items() if _DIGITS.search(stem)}
    if not numbered:
        return tuple(sorted(stems))
    _require_one_series(numbered)  # a picture with no number is then a cover or similar, and is left out
    decimals = {name: found for name, stem in numbered.items() if (found := _DECIMAL.fullmatch(stem))}
    by_numbers = tuple(natsorted(numbered, key=numbered.__getitem__, alg=ns.IGNORECASE))
    # If all have the same number before the point, it names the video, and the number after it counts the frames.
    if len(decimals) == len(numbered) and len({found[2] for found in decimals.values()}) > 1:
        by_time = sorted(by_numbers, key=lambda name: float(decimals[name][1]))
        differing = [pair for pair in zip(by_time, by_numbers, strict=True) if pair[0] != pair[1]]
        if differing:
            timed, counted = differing[0]
            raise ValueError(
                f"its names give two orders: as times in seconds, {timed!r} comes before {counted!r}, and as two "
                "counters it comes after (pad the digits to one length, or list the frames in the row)"
            )
    return by_numbers


def _require_one_series(stems: dict[str, str]) -> None:
    """Raise ValueError for a second series, such as optical flow or masks, which would be played as frames."""
    by_prefix: dict[str, str] = {}
    by_numbers: dict[tuple[str, ...], str] = {}
    for name, stem in sorted(stems.items()):
        by_prefix.setdefault(_DIGITS.split(stem, 1)[0].lower(), name)
        twin = by_numbers.setdefault(tuple(_DIGITS.findall(stem)), name)
        if twin != name or len(by_prefix) > 1:
            other = twin if twin != name else next(iter(by_prefix.values()))
            raise ValueError(
                f"it holds more than one series of pictures, such as {other!r} and {name!r} "
                "(give each series a folder, or list the frames in the row)"
            )


class FrameFolder:
    """Reads the pictures of one folder, in order. It keeps no file open."""

    def __init__(self, pictures: Sequence[Stored]) -> None:
        self.pictures = pictures

    @classmethod
    def at(cls, source: Source) -> "FrameFolder | None":
        """Return the folder at `source`, or None for a file. Raise VideoError if it is not a folder of frames."""
        place = source.data
        if isinstance(place, Stored) and place.is_folder():
            files = {os.path.basename(file.name): file for file in place.files()}
        elif isinstance(place, str) and not source.fetched_by_ffmpeg and os.path.isdir(place):
            with os.scandir(place) as entries:
                files = {entry.name: _PlainFile(entry.path) for entry in entries if not entry.is_dir()}
        else:
            return None
        with source.as_bad_request():
            return cls([files[name] for name in in_order(tuple(files))])

    def segment(self, source: Source, fps: Fraction, span: Span | None) -> Segment:
        """Return the span of a video that shows these pictures at `fps`. Raise ValueError as `cut` does."""
        count = len(self.pictures)
        times = np.arange(count, dtype=np.float64) * fps.denominator / fps.numerator
        times.flags.writeable = False
        unsized = cut(Index(times, count / fps, fps, Picture(0, 0), "", None), span)
        with self._opened(source, unsized.first) as image:
            picture, codec = Picture(image.height, image.width), str(image.format).lower()
        whole = replace(unsized.whole, picture=picture, codec=codec)
        index = whole if unsized.is_whole else replace(unsized.index, picture=picture, codec=codec)
        return Segment(whole, index, unsized.first)

    def identities(self, frames: Ints) -> list[Identity | None] | None:
        """Return these pictures' identities, or None if one has none. Overwriting one changes no folder's times."""
        found = [self.pictures[frame].identity() for frame in frames.tolist()]
        return None if None in found else found

    def read(self, source: Source, slots: dict[int, list[int]], size: Size, pixels: Pixels, threads: int) -> None:
        """Read each frame in `slots` into the positions of `pixels` that `slots` gives for it."""

        def read_one(frame: int) -> None:
            with self._opened(source, frame) as image:
                stored = np.array(image if image.mode == "RGB" else image.convert("RGB"))
            pixels[slots[frame]] = resize(stored, size)

        with ThreadPoolExecutor(threads, "trainfeed-decode") as pool:
            list(pool.map(read_one, sorted(slots)))

    @contextmanager
    def _opened(self, source: Source, frame: int) -> Iterator[Image.Image]:
        source.check()
        picture = self.pictures[frame]
        try:
            picture.verify()
            with picture.open() as file, Image.open(file, formats=_FORMATS) as image:  # type: ignore[arg-type]
                if image.width * image.height > MAX_FRAME_PIXELS:
                    raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_FRAME_PIXELS:,} pixels")
                yield image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:  # each is one of Pillow's
            name = os.path.basename(picture.name)
            raise source.error(f"its picture {name!r} cannot be read ({cause_of(error)})", fault_of(error)) from error

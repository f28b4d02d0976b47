"""Records which frames the reader gave the framework, and from which video."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainfeed.reading.reader import RunVideo
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original
from trainfeed.video.convert import Pixels
from trainfeed.video.index import Ints
from trainfeed.video.segments import Segment


@dataclass(frozen=True)
class Reading:
    """The frames that one read of a video returned."""

    name: str
    segment: Segment
    is_folder: bool
    frames: Ints  # counted within the part
    pixels: Pixels


@contextmanager
def watched() -> Iterator[list[Reading]]:
    """Collect every read made in the block. A training run records no pixels, so this takes them from the reader."""
    readings: list[Reading] = []

    def keep(original: Original, video: RunVideo, /, frames: Ints, *args: object, **kwargs: object) -> Pixels | None:
        pixels: Pixels | None = original(video, frames, *args, **kwargs)
        if pixels is not None:
            readings.append(Reading(video.source.name, video.segment, video.folder is not None, frames, pixels))
        return pixels

    with patching.wrapped(RunVideo, "frames", keep):
        yield readings

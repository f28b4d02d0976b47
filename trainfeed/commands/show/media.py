"""Describes a row's videos and images: turns the batch's pixels back into pictures, and adds what the reader knows."""

import base64
import dataclasses
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from trainfeed.commands.show.encoder import Encoder, Kind, Reading, RowContents
from trainfeed.commands.show.text import quoted, size_of
from trainfeed.reading.media_files import path_of
from trainfeed.reading.reader import display_name
from trainfeed.rows import video_names
from trainfeed.runtime.console import count
from trainfeed.video.convert import Pixels, Size

_KEYS = {"video": "pixel_values_videos", "image": "pixel_values"}
_CUTS_PATCHES = ("Qwen2VL", "Qwen3VL")  # how their classes' names start. Others order a patch's values differently
_CHANNELS = 3
MAX_MEDIA = 16  # in one row
_MAX_PICTURES = 64  # in one row
_MAX_FRAMES = 32  # of one video
_JPEG_QUALITY = 85
_MAX_SIDE = 1600
_SHRINK = 0.75
_LEAST_SIDE = 16
_BEST_PNG_RATIO = 20  # a larger picture is not worth trying
Tensors = Mapping[str, torch.Tensor]
Visual = Literal["video", "image"]
Limits = Callable[[Reading, Size], list[str]]


@dataclass(frozen=True)
class Pictures:
    """A video's frames, or one image. A picture is computed only if it is shown."""

    count: int
    size: Size
    at: Callable[[int], Pixels]
    tokens: int | None = None
    together: int = 1  # the frames that share their tokens


def pictures_in(batch: Mapping[str, object], kind: Visual, processors: object) -> list[Pictures]:
    """Return each video or image in the batch. The list is empty if there is none, or if their layout is not known."""
    values, grids = batch.get(_KEYS[kind]), batch.get(f"{kind}_grid_thw")
    processor = getattr(processors, f"{kind}_processor", None) or getattr(processors, "image_processor", None)
    if not isinstance(values, torch.Tensor) or processor is None or not hasattr(processor, "image_mean"):
        return []
    if any(parent.__name__.startswith(_CUTS_PATCHES) for parent in type(processor).__mro__):
        return _from_patches(values, grids, processor, kind == "video") if isinstance(grids, torch.Tensor) else []
    if values.dim() < 4 or values.shape[-3] != _CHANNELS or (kind == "video" and values.dim() != 5):
        return []
    groups = values if kind == "video" else values.reshape(-1, 1, *values.shape[-3:])
    size = values.shape[-2], values.shape[-1]
    return [
        Pictures(len(group), size, functools.partial(_picture, group[:, None], size, processor)) for group in groups
    ]


def _from_patches(values: torch.Tensor, grids: torch.Tensor, processor: Any, is_video: bool) -> list[Pictures]:
    side, depth, merge = processor.patch_size, processor.temporal_patch_size, processor.merge_size
    found = []
    for patches, (times, rows, columns) in zip(values.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        cut = patches.reshape(times, rows // merge, columns // merge, merge, merge, _CHANNELS, depth, side, side)
        # To time, frame, channel, then the three parts of the height and the three of the width.
        frames = cut.permute(0, 6, 5, 1, 3, 7, 2, 4, 8)
        size = rows * side, columns * side
        at = functools.partial(_picture, frames, size, processor)
        found.append(Pictures(times * depth if is_video else 1, size, at, len(patches) // merge**2, depth))
    return found


def _picture(frames: torch.Tensor, size: Size, processor: Any, at: int) -> Pixels:
    """Return frame number `at`, with the scaling undone. `frames` is by group, and then by frame within the group."""
    values = frames[divmod(at, frames.shape[1])].reshape(_CHANNELS, *size).float().permute(1, 2, 0)
    if processor.do_normalize:
        values = values * torch.tensor(processor.image_std) + torch.tensor(processor.image_mean)
    if processor.do_rescale:
        values = values / processor.rescale_factor
    pixels: Pixels = values.round().clamp(0, 255).to(torch.uint8).numpy()
    return pixels


@dataclass
class FoundMedia:
    """One video, image or audio clip of a row, with all that is known about it."""

    kind: Kind
    number: int
    given: object = None  # what the row holds for it
    pictures: Pictures | None = None
    is_from_batch: bool = True
    reading: Reading | None = None
    stamps: Sequence[float | None] = ()  # the prompt's timestamp for each group of frames
    seconds_apart: float | None = None  # between frames, for a model that gets a frame rate as input

    @property
    def is_list(self) -> bool:
        return isinstance(video_names.restore_frames(self.given), list)


@dataclass(frozen=True)
class Embedded:
    """A picture as a data URL, and whether it was changed to fit."""

    address: str
    is_exact: bool
    is_smaller: bool


@dataclass(frozen=True)
class Frame:
    """One picture on the page, and its caption."""

    picture: Embedded
    number: int | None  # in the file, from 0
    time: float | None
    prompt_time: float | None
    is_repeat: bool


@dataclass(frozen=True)
class VideoExtent:
    """The size and length of a video, at its source or as the model gets it."""

    size: str
    frames: int
    fps: float | None = None
    seconds: float | None = None
    tokens: int | None = None


@dataclass
class Medium:
    """What the page shows of one video, image or audio clip."""

    kind: Kind
    number: int
    name: str
    source: VideoExtent | None = None
    model: VideoExtent | None = None
    is_from_batch: bool = True
    limits: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)


def name_of(given: object) -> str:
    """Return a short name for an entry of a row's videos, images or audios."""
    frames, _ = video_names.split_fit(video_names.restore_frames(given))
    if isinstance(frames, list):
        return f"a list of {count(len(frames), 'picture')}" + (f", from {name_of(frames[0])}" if frames else "")
    path = path_of(frames)
    return "stored in the row" if path is None else quoted(display_name(path))


def find(
    batch: Tensors, encoder: Encoder, contents: RowContents, readings: list[Reading], stamps: list[float | None]
) -> list[FoundMedia]:
    """Return the row's media, each matched with its pictures in the batch and with what the reader read."""
    videos, copies = _in_batch(batch, "video", encoder, contents)
    _add_readings(videos, readings, copies)
    _add_prompt_times(videos, batch, stamps)
    if all(video.pictures and video.is_from_batch for video in videos):
        images, _ = _in_batch(batch, "image", encoder, contents)
    else:  # the frames may be among the batch's images
        images = _named("image", contents)
    return videos + images + _named("audio", contents)


def _named(kind: Kind, contents: RowContents) -> list[FoundMedia]:
    return [FoundMedia(kind, number, given) for number, given in enumerate(contents.media[kind], 1)]


def _in_batch(batch: Tensors, kind: Visual, encoder: Encoder, contents: RowContents) -> tuple[list[FoundMedia], int]:
    """Return the media of one kind, and how many copies the batch has of each. A preference pair has two."""
    named, pictures = _named(kind, contents), pictures_in(batch, kind, encoder.processor)
    if not pictures:
        return named, 1
    copies = 2 if encoder.has_pairs and len(pictures) == 2 * len(named) else 1
    if len(pictures) != copies * len(named):  # tiles, or media that are named elsewhere in the row
        return [FoundMedia(kind, number, pictures=one) for number, one in enumerate(pictures, 1)], 1
    for found, one in zip(named, pictures, strict=False):
        found.pictures = one
    return named, copies


def _add_readings(videos: list[FoundMedia], readings: list[Reading], copies: int) -> None:
    """Match the videos with the last readings, which made the batch. Frames get times only if the counts agree."""
    files = [video for video in videos if not video.is_list]
    if not files or len(readings) < len(files) * copies:
        return
    for video, reading in zip(files, readings[-len(files) * copies :], strict=False):
        video.reading = reading
        if video.pictures is None:
            pixels = reading.pixels
            video.pictures = Pictures(len(pixels), (pixels.shape[1], pixels.shape[2]), pixels.__getitem__)
            video.is_from_batch = False


def _add_prompt_times(videos: list[FoundMedia], batch: Tensors, stamps: list[float | None]) -> None:
    gaps = torch.as_tensor(batch.get("second_per_grid_ts", [])).flatten().tolist()
    for video in videos:
        if video.pictures is None or video.pictures.tokens is None:
            return
        groups = video.pictures.count // video.pictures.together
        video.stamps, stamps = stamps[:groups], stamps[groups:]
        if video.number <= len(gaps):
            video.seconds_apart = gaps[video.number - 1] / video.pictures.together


def describe(found: list[FoundMedia], limits: Limits, most_bytes: int) -> list[Medium]:
    """Describe the first `MAX_MEDIA` media, with pictures that take at most `most_bytes` together."""
    found = found[:MAX_MEDIA]
    counts = [min(one.pictures.count, _MAX_FRAMES) if one.pictures else 0 for one in found]
    while sum(counts) > _MAX_PICTURES:
        counts[counts.index(max(counts))] -= 1
    bytes_each = most_bytes // max(sum(counts), 1)
    return [_medium(one, shown, bytes_each, limits) for one, shown in zip(found, counts, strict=True)]


def _medium(found: FoundMedia, shown: int, bytes_each: int, limits: Limits) -> Medium:
    pictures, reading = found.pictures, found.reading
    name = "as the batch holds it" if found.given is None else name_of(found.given)
    medium = Medium(found.kind, found.number, quoted(reading.name) if reading else name)
    if pictures is None:
        if found.kind != "audio":
            medium.remarks.append("It is not shown, because trainfeed cannot undo how this model lays out its pixels.")
        return medium

    medium.is_from_batch = found.is_from_batch
    medium.model = VideoExtent(size_of(pictures.size), pictures.count, tokens=pictures.tokens)
    if reading:
        index = reading.segment.index
        seconds = float(index.duration)
        medium.source = VideoExtent(size_of(index.picture.size), len(index), float(index.fps), seconds)
        medium.model = dataclasses.replace(medium.model, fps=pictures.count / seconds, seconds=seconds)
        medium.limits = limits(reading, pictures.size)
    places = np.linspace(0, pictures.count - 1, shown).round().astype(int).tolist()
    medium.frames = [_frame(found, pictures, at, bytes_each) for at in places]
    medium.remarks = _remarks(found, pictures, medium.frames)
    return medium


def _is_as_read(pictures: Pictures, reading: Reading) -> bool:
    """Return whether the processor kept the frames that were read. It may repeat the last one to fill a group."""
    return 0 <= pictures.count - len(reading.frames) < pictures.together


def _frame(found: FoundMedia, pictures: Pictures, at: int, most_bytes: int) -> Frame:
    picture, reading, group = embed(pictures.at(at), most_bytes), found.reading, at // pictures.together
    stamp = found.stamps[group] if group < len(found.stamps) else None
    if reading is None or not _is_as_read(pictures, reading):
        return Frame(picture, None, None, stamp, False)
    last = len(reading.frames) - 1
    frame = int(reading.frames[min(at, last)])
    is_repeat = at > last or (at > 0 and frame == reading.frames[at - 1])
    time = float(reading.segment.index.timestamps[frame])
    return Frame(picture, reading.segment.first + frame, time, stamp, is_repeat)


def _remarks(found: FoundMedia, pictures: Pictures, frames: list[Frame]) -> list[str]:
    remarks, reading = [], found.reading
    if not found.is_from_batch:
        remarks.append(
            "These frames come from the reader, not from the batch, because trainfeed cannot undo how this model "
            "lays out its pixels. Its processor may still resize or crop them."
        )
    if found.is_list:
        remarks.append("Frames that are given as a list of pictures have no timestamps.")
    elif found.kind == "video" and reading is None:
        remarks.append("trainfeed's reader did not read it, so its source and its frames' true times are not known.")
    if reading:
        segment = reading.segment
        if not _is_as_read(pictures, reading):
            remarks.append(f"The processor sampled again from the {len(reading.frames):,} frames that were read.")
        if reading.is_folder:
            remarks.append("It is a folder of frames.")
        if not segment.is_whole:
            start, total = segment.times_in_whole[0], float(segment.whole.duration)
            remarks.append(f"It is a segment that starts at {start:.2f} s of {total:.2f} s. Times count from there.")
    if any(frame.prompt_time is not None for frame in frames):
        remarks.append(f"The prompt has one timestamp for every {pictures.together} frames.")
    if found.seconds_apart is not None:
        remarks.append(f"The model is told that its frames are {found.seconds_apart:.3g} s apart.")
    if len(frames) < pictures.count:
        remarks.append(f"{len(frames)} of its {pictures.count:,} frames are shown, evenly spaced.")
    if any(frame.picture.is_smaller for frame in frames):
        remarks.append("To keep the page small, pictures are JPEGs, and smaller than the model gets them.")
    elif not all(frame.picture.is_exact for frame in frames):
        remarks.append("To keep the page small, pictures are JPEGs.")
    return remarks


def embed(pixels: Pixels, most_bytes: int) -> Embedded:
    """Return the picture as an exact PNG if that fits in `most_bytes`, or else as a JPEG, shrunk until it fits."""
    original = Image.fromarray(pixels)
    if pixels.size <= most_bytes * _BEST_PNG_RATIO and len(address := _address(original, "png")) <= most_bytes:
        return Embedded(address, True, False)
    side = min(max(original.size), _MAX_SIDE)
    while True:
        image = original.copy()
        image.thumbnail((side, side))
        address = _address(image, "jpeg", quality=_JPEG_QUALITY, optimize=True)
        if len(address) <= most_bytes or side <= _LEAST_SIDE:
            return Embedded(address, False, image.size != original.size)
        side = int(side * _SHRINK)


def _address(image: Image.Image, form: str, **options: object) -> str:
    data = io.BytesIO()
    image.save(data, form, **options)
    return f"data:image/{form};base64,{base64.b64encode(data.getvalue()).decode()}"

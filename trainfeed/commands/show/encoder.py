"""Defines what `show` needs from a framework: its rows before encoding, and a way to encode any one of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from trainfeed.loader.fillers import Batch, Sample
from trainfeed.reading.reader import RunVideo
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.trainer.attachment import FrameworkSession
from trainfeed.video.convert import Pixels, Size
from trainfeed.video.index import Ints
from trainfeed.video.segments import Segment

Kind = Literal["video", "image", "audio"]
KINDS: tuple[Kind, ...] = ("video", "image", "audio")


@dataclass(frozen=True)
class Reading:
    """The frames that one read of a video returned."""

    name: str
    segment: Segment
    is_folder: bool
    frames: Ints  # counted within the segment
    pixels: Pixels

    @classmethod
    def of(cls, video: RunVideo, frames: Ints, pixels: Pixels) -> "Reading":
        return cls(video.source.name, video.segment, video.folder is not None, frames, pixels)


@dataclass(frozen=True)
class Split:
    """The rows of one data split, after the same sampling, mixing and splitting as in training."""

    rows: Any  # a `datasets.Dataset`
    row_ids: SampleRowIds
    is_trained: bool


@dataclass(frozen=True)
class RowContents:
    """The turns and media of one row, as the framework reads them."""

    turns: Sequence[object]
    media: Mapping[Kind, Sequence[object]]


@dataclass
class Encoded:
    """The samples that one row gives, and its row events."""

    samples: list[Sample] = field(default_factory=list)  # none if the row is lost, and several if it is split
    events: list[RowEvent] = field(default_factory=list)


class Encoder(Protocol):
    """Encodes and collates single rows as a framework does in training."""

    session: FrameworkSession
    splits: list[Split]  # the one for training first
    tokenizer: Any
    processor: object
    placeholders: Mapping[int, str]  # the tokens that stand for media, each with a name that may show its kind
    has_pairs: bool  # a sample is a chosen and a rejected sequence
    has_token_loss: bool  # whether a batch's labels say which tokens carry loss
    remarks: list[str]  # how training differs from a row alone

    def contents(self, row: Row) -> RowContents: ...

    def encode(self, row: Row, row_id: int) -> Encoded:
        """Encode a row, and judge it as `check` does. The current recording says whether pixels are needed."""

    def collate(self, sample: Sample) -> Batch: ...

    def limits(self, row: Row, reading: Reading, size: Size) -> list[str]:
        """Describe the settings that decided a video's number of frames and their `size`."""

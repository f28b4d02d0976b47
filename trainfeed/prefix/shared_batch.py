"""Turns a model's inputs into one sequence in which each shared segment appears once, and expands its outputs."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainfeed.prefix.tree import Numbers, Segment, Tokens, find_segments
from trainfeed.reading import uint8

Inputs = Mapping[str, Any]
_MEDIA = (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw"))  # images, and then videos
_BY_TOKEN = ("input_ids", "position_ids", "mm_token_type_ids")
# These describe the batch as it came, so they would be wrong for the shared sequence.
_DROPPED = (
    *("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("second_per_grid_ts", "text_position_ids"),
)
_NOT_FOR_THE_LAYERS = ("labels", "loss_scale", "logits_to_keep", "margin", "num_items_in_batch", "rope_deltas")
_KNOWN = {*_BY_TOKEN, *_DROPPED, *_NOT_FOR_THE_LAYERS, *(name for kind in _MEDIA for name in kind)}
_READ_ON_HOST = ("input_ids", "position_ids", "attention_mask", "cu_seq_lens_q", *(grids for _, grids in _MEDIA))
_ROPE_AXES = 3  # time, height and width. A row of text positions may come before them


class MediaTokens(NamedTuple):
    """The ids of the tokens that stand for pictures, and how many patches make one side of such a token."""

    image: int
    video: int
    merge_size: int


@dataclass(frozen=True)
class _Picture:
    """One image or video. `start` and `end` count the tokens of the flattened batch."""

    kind: int  # its place in `_MEDIA`
    number: int  # its place among the batch's pictures of that kind
    start: int
    end: int
    grid: list[int]


class SharedBatch:
    """A batch whose sequences share segments. It knows where each token of the batch is in the shared sequence."""

    def __init__(
        self, segments: list[Segment], spans: list[tuple[int, int]], pictures: list[_Picture], shape: tuple[int, int]
    ) -> None:
        """`spans` has the start and end of each sequence in the flattened batch, which has the given `shape`."""
        self.segments, self.shape, self._all_pictures = segments, shape, pictures
        self.starts = [0, *itertools.accumulate(map(len, segments))]  # in the shared sequence, and its end
        # Padding gets a real token's state. No loss reads it, but it must be finite.
        places = np.zeros(shape[0] * shape[1], np.int64)
        rows = np.zeros((len(spans), max(end - start for start, end in spans)), np.int64)
        sources, owners = [], []
        for segment, at in zip(segments, self.starts, strict=False):
            own, first = np.arange(at, at + len(segment)), segment.sequences[0]
            for number in segment.sequences:
                places[spans[number][0] + segment.start :][: len(segment)] = own
                rows[number, segment.start : segment.end] = own
            sources.append(own - at + segment.start + spans[first][0])
            owners.append(own - at + segment.start + first * rows.shape[1])
        self._indices = {"places": places.reshape(shape), "sources": np.concatenate(sources)}
        self._indices.update(rows=rows, owners=np.concatenate(owners))
        self._on_devices: dict[tuple[str, torch.device], torch.Tensor] = {}
        kept = np.isin([picture.start for picture in pictures], self._indices["sources"])
        self._pictures = sorted(itertools.compress(pictures, kept), key=lambda picture: places[picture.start])

    @classmethod
    def find(cls, inputs: Inputs, tokens: MediaTokens, is_flash: bool) -> "SharedBatch | None":
        """Return what a batch shares, or None if that is nothing or we cannot be sure. The host reads the tokens."""
        if any(torch.is_tensor(value) and name not in _KNOWN for name, value in inputs.items()):
            return None
        if inputs["position_ids"].is_floating_point():  # they are compared as integers
            return None
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != ids.shape:
            return None
        inputs = _with_host_copies(inputs)
        ids, spans = inputs["input_ids"], _sequence_spans(inputs, is_flash)
        if spans is None:
            return None
        positions = inputs["position_ids"]
        positions = positions[-_ROPE_AXES:] if positions.dim() == 3 else positions[None]
        keys = torch.cat([torch.zeros_like(ids)[None], ids[None], positions.expand(-1, *ids.shape).to(ids)])
        by_token = np.ascontiguousarray(keys.flatten(1).numpy().T)
        pictures = _find_pictures(inputs, tokens, by_token[:, 1])
        if pictures is None:
            return None
        for kind, (pixels, _) in enumerate(_MEDIA):
            own = [picture for picture in pictures if picture.kind == kind]
            firsts = uint8.find_repeats(inputs[pixels], [one.grid for one in own]) if own else []
            for picture, first in zip(own, firsts, strict=True):
                by_token[picture.start, 0] = 1 + (first if own[first].grid == picture.grid else picture.number)
        sequences = []
        for start, end in spans:
            media = [(one.start - start, one.end - start) for one in pictures if start <= one.start and one.end <= end]
            sequences.append(Tokens(by_token[start:end], media))
        # LLaMA-Factory hides a blank image under the padding, so that every rank calls the tower.
        if sum(len(one.media) for one in sequences) != len(pictures):
            return None
        segments = find_segments(sequences)
        is_shared = any(len(segment.sequences) > 1 for segment in segments)
        return cls(segments, spans, pictures, (ids.shape[0], ids.shape[1])) if is_shared else None

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def video_grids(self) -> list[list[int]]:
        """The grids of the videos that are computed."""
        return [picture.grid for picture in self._pictures if _MEDIA[picture.kind][1] == "video_grid_thw"]

    def _index(self, name: str, device: torch.device) -> torch.Tensor:
        if (name, device) not in self._on_devices:
            self._on_devices[name, device] = torch.from_numpy(self._indices[name]).to(device, non_blocking=True)
        return self._on_devices[name, device]

    def compact(self, inputs: Inputs) -> dict[str, Any]:
        """Return the model's inputs for the shared sequence, with one copy of each shared picture."""
        compact = without_layout(inputs)
        for name in _BY_TOKEN:
            if (value := inputs.get(name)) is not None:
                by_token = value.expand(*value.shape[:-2], *self.shape).flatten(-2)
                compact[name] = by_token[..., None, self._index("sources", value.device)]
        for kind, (pixels, grids) in enumerate(_MEDIA):
            if kept := [picture.number for picture in self._pictures if picture.kind == kind]:
                sizes = [picture.grid for picture in self._all_pictures if picture.kind == kind]
                compact[pixels] = uint8.select(inputs[pixels], sizes, kept)
                compact[grids] = torch.tensor([sizes[number] for number in kept]).to(inputs[grids], non_blocking=True)
        return compact

    def expand(self, states: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """Return the states of the shared sequence in the batch's shape, or only those at each row's `positions`."""
        places = self._index("places", states.device)
        return states[0, places if positions is None else places.gather(1, positions.to(states.device))]

    def to_rows(self, states: torch.Tensor) -> torch.Tensor:
        """Return a row of states for each sequence, padded on the right."""
        return states[0, self._index("rows", states.device)]

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Undo `to_rows`."""
        return rows.flatten(0, 1)[None, self._index("owners", rows.device)]


def without_layout(inputs: Inputs) -> dict[str, Any]:
    """Return the inputs without those that describe the rows and their padding."""
    return {name: value for name, value in inputs.items() if name not in _DROPPED}


def has_several_sequences(inputs: Inputs) -> bool:
    """Return whether a batch has more than one sequence. This does not wait for the device."""
    ids, bounds = inputs.get("input_ids"), inputs.get("cu_seq_lens_q")
    return ids is not None and ids.dim() == 2 and (len(ids) > 1 or (bounds is not None and len(bounds) > 2))


def _with_host_copies(inputs: Inputs) -> Inputs:
    """Return the inputs with their tokens, positions and sizes on the host. This waits for the device only once."""
    small = {name: inputs[name] for name in _READ_ON_HOST if inputs.get(name) is not None}
    device = inputs["input_ids"].device
    joined = torch.cat([value.flatten().to(device, torch.int64) for value in small.values()]).cpu()
    parts = joined.split([value.numel() for value in small.values()])
    return {**inputs, **{name: part.view(small[name].shape) for name, part in zip(small, parts, strict=True)}}


def _sequence_spans(inputs: Inputs, is_flash: bool) -> list[tuple[int, int]] | None:
    """Return each sequence's start and end in the flattened batch, or None for packs or a mask that we do not know."""
    (rows, width), mask = inputs["input_ids"].shape, inputs.get("attention_mask")
    if rows == 1:  # padding-free. Only flash attention keeps such sequences apart
        bounds = inputs["cu_seq_lens_q"].tolist()
        is_plain = is_flash and mask is None and bounds[0] == 0 and bounds[-1] == width
        return list(itertools.pairwise(bounds)) if is_plain and len(set(bounds)) == len(bounds) else None
    if mask is None:  # transformers then looks for packs in the text positions, if there are any
        has_text_positions = inputs["position_ids"].shape[:-2] != (_ROPE_AXES,)
        return None if has_text_positions else [(row * width, (row + 1) * width) for row in range(rows)]
    spans = []
    for row, values in enumerate(mask.numpy()):
        real = np.flatnonzero(values)
        if not len(real) or not np.all(values[real[0] : real[-1] + 1] == 1):
            return None
        spans.append((row * width + int(real[0]), row * width + int(real[-1]) + 1))
    return spans


def _find_pictures(inputs: Inputs, tokens: MediaTokens, ids: Numbers) -> list[_Picture] | None:
    """Return where the model will put each image and video, or None if their tokens do not match their grids."""
    pictures, merged = [], tokens.merge_size**2
    for kind, (pixels, grids) in enumerate(_MEDIA):
        if inputs.get(pixels) is None:
            continue
        if inputs.get(grids) is None:
            return None
        places, sizes = np.flatnonzero(ids == tokens[kind]), inputs[grids].tolist()
        ends = [0, *itertools.accumulate(frames * rows * columns // merged for frames, rows, columns in sizes)]
        if ends[-1] != len(places) or len(places) * merged != len(inputs[pixels]):
            return None
        for number, (start, end) in enumerate(itertools.pairwise(ends)):
            pictures.append(_Picture(kind, number, int(places[start]), int(places[end - 1]) + 1, sizes[number]))
    return pictures

"""Saves a small extract of what the model gets from one sample, and compares two such extracts."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves

from trainfeed.loader.fillers import Batch

Fingerprint = dict[str, NDArray[np.generic]]  # for each input of the model, its shape and some of its values
_POSITIONS = ("position_ids", "rope_deltas")
_SHAPE = " shape"
_MOST_VALUES = 1 << 17  # of one tensor. All the pixels of one row can be half a gigabyte
# In levels of 255, over two frames. Our resizing and stock's round differently, and stay well below both limits.
_MOST_MEAN_GAP = 1.0
_LARGE_GAP = 16  # as where a small object has moved
_MOST_LARGE_SHARE, _FEW_VALUES = 0.001, 3


@dataclass(frozen=True)
class InputDifference:
    """How a sample's model inputs differ between the two runs."""

    text: str
    is_of_positions: bool = False
    in_every_frame: bool = False  # the pixels differ throughout, and nothing else does


def path_of(folder: Path, index: int) -> Path:
    """Return the file of a sample's fingerprint, in a run's folder."""
    return folder / "inputs" / f"{index}.npz"


def save(batch: Batch, path: Path) -> None:
    """Save the shape and some values of each tensor in the batch. The tensors may be on any device."""
    found: Fingerprint = {}
    for key, value in batch.items():
        for number, tensor in enumerate(filter(torch.is_tensor, tree_leaves(value))):
            name, values = f"{key}[{number}]" if number else key, tensor.detach().cpu().flatten()
            if len(values) > _MOST_VALUES:  # the same places in both runs, spread over the whole tensor
                values = values[np.sort(np.random.default_rng(0).integers(len(values), size=_MOST_VALUES))]
            found[name] = (values.float() if values.is_floating_point() else values).numpy()
            found[name + _SHAPE] = np.array(tensor.shape)
    path.parent.mkdir(exist_ok=True)
    np.savez(path, allow_pickle=False, **found)


def compare(ours: Fingerprint, theirs: Fingerprint, frames: int, level: float) -> tuple[InputDifference | None, float]:
    """Return the first difference that rounding cannot explain, and the largest mean gap between pixels, in levels.

    `frames` is how many the sample's videos have. `level` is one 255th of the pixels' range, after normalization.
    """
    if lacking := sorted(name for name in ours.keys() ^ theirs.keys() if not name.endswith(_SHAPE)):
        return InputDifference(f"only one of the runs gives the model {', '.join(lacking)}"), 0.0
    names = sorted((name for name in ours if not name.endswith(_SHAPE)), key=lambda name: "input_ids" not in name)
    for name in names:
        own, other = ours[name + _SHAPE].tolist(), theirs[name + _SHAPE].tolist()
        if own != other:
            return InputDifference(f"{name} has the shape {own} with trainfeed, and {other} without"), 0.0
    largest = 0.0
    for name in sorted(names, key=lambda name: "pixel" in name):
        own, other = ours[name].astype(np.float64), theirs[name].astype(np.float64)
        is_float = ours[name].dtype.kind == "f"
        if "pixel" in name and is_float and len(own):
            difference, gap = _compare_pixels(name, np.abs(own - other) / level, frames)
            largest = max(largest, gap)
            if difference:
                return difference, largest
        elif not (np.allclose(own, other, rtol=1e-2, atol=1e-4) if is_float else np.array_equal(own, other)):
            return InputDifference(f"{name} has other values", is_of_positions=name.endswith(_POSITIONS)), largest
    return None, largest


def _compare_pixels(name: str, gaps: NDArray[np.float64], frames: int) -> tuple[InputDifference | None, float]:
    """Compare the pixels two frames at a time, because a mean over a long video would hide a single wrong frame.

    Every model lays out its frames in order, so equal parts of the tensor are equal parts of the time.
    """
    parts = np.array_split(gaps, min(max(math.ceil(frames / 2), 1), len(gaps)))
    means = [float(part.mean()) for part in parts]
    are_right = [  # NaN is wrong too
        mean <= _MOST_MEAN_GAP and np.sum(part > _LARGE_GAP) <= max(_MOST_LARGE_SHARE * len(part), _FEW_VALUES)
        for part, mean in zip(parts, means, strict=True)
    ]
    if all(are_right):
        return None, max(means)
    first = are_right.index(False)
    where = f", first near frame {2 * first + 1} of {frames}" if len(parts) > 1 else ""
    text = f"{name} differs{where}, by {means[first]:.1f} levels of 255 on average"
    return InputDifference(text, in_every_frame=statistics.median_low(means) > max(means) / 4), max(means)

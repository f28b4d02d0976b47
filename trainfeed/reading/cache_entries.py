"""How frames and indexes are laid out in the cache. Plain JSON and numbers: nothing in an entry is executed."""

import dataclasses
import io
import itertools
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from trainfeed.video.convert import Picture, Pixels
from trainfeed.video.index import Index, Packets

Entry = tuple[dict[str, Any], bytes | memoryview]
_JPEG_QUALITY = 95


def from_frames(pixels: Pixels, form: str) -> Entry:
    if form == "raw":
        return {"shape": pixels.shape}, pixels.reshape(-1).data
    buffer, ends = io.BytesIO(), []
    for frame in pixels:
        Image.fromarray(frame).save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        ends.append(buffer.tell())
    return {"shape": pixels.shape, "jpeg_ends": ends}, buffer.getvalue()


def to_frames(meta: dict[str, Any], payload: bytes | bytearray | memoryview) -> Pixels:
    if "jpeg_ends" not in meta:
        return np.frombuffer(payload, np.uint8).reshape(meta["shape"])
    pixels = np.empty(meta["shape"], np.uint8)
    for frame, (start, end) in zip(pixels, itertools.pairwise([0, *meta["jpeg_ends"]]), strict=True):
        frame[:] = Image.open(io.BytesIO(payload[start:end]), formats=["JPEG"])
    return pixels


def from_index(index: Index) -> Entry:
    packets = index.packets
    arrays = [] if packets is None else [packets.pts, packets.keys, packets.key_dts, packets.shown, packets.sizes]
    meta = {
        "duration": str(index.duration),
        "fps": str(index.fps),
        "picture": dataclasses.asdict(index.picture),
        "codec": index.codec,
        "lost_frames": index.lost_frames,
        "lengths": [len(array) for array in (index.timestamps, *arrays)],
    }
    return meta, b"".join([index.timestamps.astype("<f8").tobytes(), *(a.astype("<i8").tobytes() for a in arrays)])


def to_index(meta: dict[str, Any], payload: bytearray) -> Index:
    timestamps, *arrays = np.split(np.frombuffer(bytes(payload), "<i8"), np.cumsum(meta["lengths"])[:-1])
    return Index(
        timestamps.view("<f8"),
        Fraction(meta["duration"]),
        Fraction(meta["fps"]),
        Picture(**meta["picture"]),
        meta["codec"],
        Packets(*arrays) if arrays else None,
        meta["lost_frames"],
    )

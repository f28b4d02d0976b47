"""Decodes with torchcodec or decord, using our index. They get only the files that they are known to read correctly."""

import importlib
import io
from types import ModuleType
from typing import Literal

import numpy as np

from trainfeed.errors import SettingsError
from trainfeed.video.convert import Pixels
from trainfeed.video.index import Index
from trainfeed.video.sources.stored import Stored
from trainfeed.video.track import Track

Backend = Literal["auto", "pyav", "torchcodec", "decord"]
_MODULES = {"torchcodec": "torchcodec.decoders", "decord": "decord.video_reader"}


def require(backend: str) -> ModuleType:
    """Import an optional backend. torchcodec also fails here when FFmpeg's shared libraries are missing."""
    try:
        return importlib.import_module(_MODULES[backend])
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().split("\n")[0]
        raise SettingsError(
            f"The video backend {backend!r} cannot be loaded ({cause}). "
            f"Run `pip install {backend}` (torchcodec also needs FFmpeg), or use the backend 'auto'."
        ) from error


def suits(backend: str, track: Track, index: Index) -> bool:
    """Return whether the file is local, undamaged and plain: MP4 or Matroska, upright, closed GOPs, no hidden frame."""
    packets, stream = index.packets, track.stream
    # Only PyAV reads through `WatchedFile`, which notices a cut connection.
    if track.source.fetched_by_ffmpeg or isinstance(track.source.data, Stored) or index.lost_frames:
        return False
    if packets is None or len(packets.shown) != len(packets.pts) or index.picture.is_turned:
        return False
    if not np.array_equal(packets.shown[packets.keys], packets.keys):
        return False
    if backend == "decord":  # it cannot choose a stream, and its FFmpeg is old
        best = track.container.streams.best("video")
        if best is None or best.index != stream.index or stream.codec_context.name not in ("h264", "hevc", "vp9"):
            return False
    return bool(track.container.format.name.startswith(("mov,", "matroska,")))


def decode(backend: str, track: Track, index: Index, frames: list[int], threads: int) -> Pixels | None:
    """Return the frames, or None if the backend fails or counts the file differently."""
    module = require(backend)
    read = _torchcodec if backend == "torchcodec" else _decord
    try:
        return read(module, track, len(index), frames, threads)
    except Exception:  # PyAV reads the file next, and names the cause if it fails too
        return None


def _torchcodec(module: ModuleType, track: Track, total: int, frames: list[int], threads: int) -> Pixels | None:
    data, stream = track.source.data, track.stream.index
    decoder = module.VideoDecoder(data, stream_index=stream, dimension_order="NHWC", num_ffmpeg_threads=threads)
    return decoder.get_frames_at(frames).data.numpy() if len(decoder) == total else None


def _decord(module: ModuleType, track: Track, total: int, frames: list[int], threads: int) -> Pixels | None:
    data = track.source.data
    reader = module.VideoReader(io.BytesIO(data) if isinstance(data, bytes) else data, num_threads=threads)
    if len(reader) != total:
        return None
    batch = reader.get_batch(frames)
    return batch.asnumpy() if hasattr(batch, "asnumpy") else np.asarray(batch)  # the user may have set a bridge

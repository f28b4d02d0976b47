"""Puts our reader in transformers' table of video decoders, which every processor uses when it is given paths."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from urllib.parse import urlparse

import numpy as np
import torch

from trainfeed.reading.reader import Reader
from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources.source import SourceLike

_RETURN_TENSORS = ("torchvision", "torchcodec")  # channels first; the others return arrays, channels last
_YOUTUBE = ("www.youtube.com", "youtube.com")  # transformers fetches these with yt-dlp


class _Forwarded(str):
    """Carries a video's name through `load_video` to our decoder, as the path of a file that is always there.

    Otherwise `load_video` refuses a file during an outage, and downloads a URL whatever the server's status.
    """

    video: str

    @classmethod
    def of(cls, video: str) -> "_Forwarded":
        forwarded = cls(__file__)
        forwarded.video = video
        return forwarded


def install(patches: Patches, reader: Reader) -> None:
    """Make transformers use our reader, once its video modules are imported."""
    patches.when_imported("transformers.video_utils", functools.partial(_patch_decoders, patches, reader))
    patches.when_imported("transformers.video_processing_utils", functools.partial(_patch_processors, patches))


def _patch_decoders(patches: Patches, reader: Reader, module: ModuleType) -> None:
    """Replace every decoder in `transformers.video_utils` with our reader."""
    decoders = require(module, "VIDEO_DECODERS")
    for name in list(decoders):
        patches.register(decoders, name, functools.partial(_decode, reader, module, name))
    ours = dict(decoders)

    def forward(original: Original, /, video: object, *args: object, **kwargs: object) -> object:
        # A decoder that someone has registered since would not understand it.
        if isinstance(video, str) and decoders == ours and urlparse(video).netloc not in _YOUTUBE:
            video = _Forwarded.of(video)
        return original(video, *args, **kwargs)

    patches.wrap_everywhere(module, "load_video", forward)


def _patch_processors(patches: Patches, module: ModuleType) -> None:
    """Let newer processors take a path without torchcodec. They require it, although our reader replaces it."""

    def fetch(original: Original, processor: object, /, videos: object, sample_indices_fn: object = None) -> object:
        if module.is_torchcodec_available():
            return original(processor, videos, sample_indices_fn)
        if isinstance(videos, list):
            return list(zip(*(fetch(original, processor, each, sample_indices_fn) for each in videos), strict=True))
        return module.load_video(videos, backend="pyav", sample_indices_fn=sample_indices_fn)

    if hasattr(module, "is_torchvision_video_decoding_available"):
        patches.wrap(module.BaseVideoProcessor, "fetch_videos", fetch)


def _decode(
    reader: Reader,
    module: ModuleType,
    name: str,
    /,
    video_path: SourceLike,
    sample_indices_fn: Callable[..., Sequence[int]],
    **kwargs: object,
) -> tuple[object, object]:
    with reader.open(video_path.video if isinstance(video_path, _Forwarded) else video_path) as video:
        index = video.index
        height, width = index.picture.size
        facts = {"total_num_frames": len(index), "fps": float(index.fps), "duration": float(index.duration)}
        metadata = module.VideoMetadata(**facts, video_backend=name)
        metadata.height, metadata.width = height, width
        frames = video.sample(np.asarray(sample_indices_fn(metadata=metadata, **kwargs)))
        pixels = video.frames(frames)
    metadata.frames_indices = np.asarray(index.positions(frames))
    if pixels is None:
        pixels = np.zeros((len(frames), height, width, 3), np.uint8)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() if name in _RETURN_TENSORS else pixels, metadata

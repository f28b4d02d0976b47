"""Provides `load_video`, which reads a video as a Qwen-VL checkpoint was trained on it, without either framework.

So the frameworks' rules for the number of frames and their size are stated here. Tests compare them with real runs.
"""

import functools
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from trainfeed.errors import SettingsError
from trainfeed.inference import record
from trainfeed.inference.as_trained import as_trained
from trainfeed.inference.limits import LLAMAFACTORY, SWIFT, Limits
from trainfeed.reading.reader import Reader, RunVideo
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8 import PROCESSORS
from trainfeed.runtime import console
from trainfeed.runtime.packages import require
from trainfeed.settings import READER_SETTINGS, Settings
from trainfeed.video.convert import Pixels, Size
from trainfeed.video.index import Ints
from trainfeed.video.sources.source import SourceLike

_DEFAULTS: Limits = {
    "video_fps": 2.0,
    "video_maxlen": 128,
    "video_max_pixels": 256 * 256,
    "video_min_pixels": 16 * 16,
    "FPS": 2.0,
    "FPS_MIN_FRAMES": 4,
    "FPS_MAX_FRAMES": 768,
    "FRAME_FACTOR": 2,
    "MODEL_SEQ_LEN": 128_000,
}
_LEAST_SIDE = 28  # of a frame, in LLaMA-Factory


class LoadedVideo(NamedTuple):
    """Holds a video's frames as the model is to see them. It is the pair that vLLM takes for a video.

    Attributes:
        frames: uint8 of shape (frames, height, width, 3), RGB, upright, already sampled and resized.
        metadata: The fields of transformers' `VideoMetadata`. `frames_indices` divided by `fps` are the frames' times
            in seconds, so they are not whole numbers where the frame rate varies.
    """

    frames: Pixels
    metadata: dict[str, Any]

    @property
    def sampled_fps(self) -> float:
        """How many of these frames there are in a second."""
        return float(len(self.metadata["frames_indices"]) / self.metadata["total_num_frames"] * self.metadata["fps"])

    def for_transformers(self) -> dict[str, Any]:
        """Return the keyword arguments that give this video to a processor, which then neither samples nor resizes."""
        return {"videos": [self.frames], "videos_kwargs": {"video_metadata": [dict(self.metadata)], **self._options()}}

    def for_vllm(self) -> dict[str, Any]:
        """Return the keys of a vLLM prompt that give it this video, which it then neither samples nor resizes."""
        return {"multi_modal_data": {"video": [self.vllm_item()]}, "mm_processor_kwargs": self._options()}

    def vllm_item(self) -> tuple[Pixels, dict[str, Any]]:
        """Return the pair with metadata that tells vLLM not to sample, as one item of `multi_modal_data["video"]`."""
        return self.frames, {**self.metadata, "do_sample_frames": False}

    def _options(self) -> dict[str, object]:
        # transformers 4 takes Qwen2.5-VL's time positions from `fps`, and version 5 from the metadata.
        return {"do_sample_frames": False, "do_resize": False, "fps": self.sampled_fps}


def load_video(source: SourceLike, model: str | os.PathLike[str], **settings: object) -> LoadedVideo:
    """Read a video as a model was trained on it: the same frames, pixels and timestamps.

    The first call for a model loads its `trainfeed_video.json` and its video processor, and prints how the reading
    differs from training. Without that file, frames are chosen and sized by the defaults of qwen-vl-utils.

    Args:
        source: As for `read_video`: a path, a segment, a member of an archive, a folder of frames, a URL or bytes.
        model: The folder or Hub id of a model or an adapter, of the Qwen-VL families.
        **settings: As for `enable`. They and their variables win over those of training.

    Raises:
        VideoError: The video cannot be read.
        SettingsError: A setting is invalid, or the model is of another family.
        TrainfeedError: The model's `trainfeed_video.json` is invalid.
    """
    loaded = Settings.load(settings)
    loaded.refuse(sorted(settings.keys() - READER_SETTINGS), "load_video only reads a video")
    reader, framework, limits, processor = _prepare(os.fspath(model), loaded, loaded.given)
    if framework == LLAMAFACTORY:
        video, read = reader.open(source, "first", limits["video_fps"]), _as_llamafactory
    else:
        video, read = reader.open(source, "best", limits["FPS"]), _as_qwen_utils
    with video:
        index, (chosen, frames) = video.index, read(video, limits, processor)
    facts = {"fps": float(index.fps), "duration": float(index.duration), "total_num_frames": len(index)}
    return LoadedVideo(frames, {**facts, "frames_indices": index.positions(chosen), "video_backend": "trainfeed"})


@functools.lru_cache(maxsize=8)
def _prepare(model: str, settings: Settings, given: frozenset[str]) -> tuple[Reader, str, Limits, Any]:
    """Return how to read for a model. `given` is only for the cache's key: `Settings` compare without it."""
    found, processor = record.find(model), _video_processor(model)
    framework = LLAMAFACTORY if found and found.framework == LLAMAFACTORY else SWIFT
    trained = as_trained(found, settings, framework, {}, why_no_fit="load_video does not see the prompt")
    session = ReadingSession(trained.settings)
    if session.reader is None:
        raise SettingsError("load_video cannot use video_backend: stock. Pass video_backend='auto'.")
    console.say(*trained.lines)
    return session.reader, framework, {**_DEFAULTS, **trained.limits}, processor


def _video_processor(model: str) -> Any:
    try:
        processor = require(transformers, "AutoVideoProcessor").from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        adapter = Path(model, "adapter_config.json")  # ms-swift saves no processor with an adapter
        base = adapter.is_file() and json.loads(adapter.read_text()).get("base_model_name_or_path")
        if not base or Path(base, adapter.name).is_file():
            raise SettingsError(f"Cannot load the video processor of {model!r}: {error}") from error
        return _video_processor(base)
    if type(processor).__name__ not in PROCESSORS.values():
        raise SettingsError(
            f"load_video supports only the Qwen-VL families, and {model!r} has a {type(processor).__name__}. "
            "Use the inference commands of the framework that trained it."
        )
    return processor


def _pixels(video: RunVideo, chosen: Ints, size: Size | None) -> Pixels:
    pixels = video.frames(chosen, size)
    assert pixels is not None, "load_video was called while only tokens are counted"
    return pixels


def _as_qwen_utils(video: RunVideo, limits: Limits, processor: Any) -> tuple[Ints, Pixels]:
    """Return the frames that ms-swift's limits give, and their pixels."""
    total, group, cell = len(video.index), limits["FRAME_FACTOR"], processor.patch_size * processor.merge_size
    available = max(total, group)
    least, most = math.ceil(limits["FPS_MIN_FRAMES"] / group) * group, limits["FPS_MAX_FRAMES"]
    count = int(min(max(available / float(video.index.fps) * limits["FPS"], least), most, available) // group * group)
    chosen = video.sample(torch.linspace(0, total - 1, count).round().long().numpy()).clip(0, total - 1)

    def pixel_limit(end: str, default_tokens: int) -> int:
        tokens = limits.get(f"VIDEO_{end}_PIXELS", default_tokens * cell**2) // cell**2
        return int(limits.get(f"VIDEO_{end}_TOKEN_NUM", tokens) * cell**2)

    share = limits["MODEL_SEQ_LEN"] * cell * cell * 0.9 / count * group
    smallest = pixel_limit("MIN", 128)
    largest = max(min(pixel_limit("MAX", 768), share), int(smallest * 1.05))
    return chosen, _pixels(video, chosen, smart_resize(*video.index.picture.size, cell, smallest, largest))


def _as_llamafactory(video: RunVideo, limits: Limits, processor: Any) -> tuple[Ints, Pixels]:
    """Return the frames that LLaMA-Factory's limits give, and their pixels after the model's processor has resized."""
    total = len(video.index)
    count = min(total, limits["video_maxlen"], max(1, math.floor(float(video.index.duration) * limits["video_fps"])))
    chosen = video.sample(np.linspace(0, total - 1, count).astype(np.int32))
    sizes = _resizes(video.index.picture.size, limits)
    # As in training, the reader resizes only where one resize is enough.
    by_reader = sizes.pop() if len(sizes) == 1 and not _resizes(sizes[0], limits) else None
    images = list(map(Image.fromarray, _pixels(video, chosen, by_reader)))
    for size in sizes:
        images = [image.resize(size[::-1]) for image in images]
    images += images[-1:] * (count % 2)
    unchanged = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False}
    return chosen, _from_patches(processor(videos=[images], **unchanged, return_tensors="pt"), processor)[:count]


def _resizes(size: Size, limits: Limits) -> list[Size]:
    """Return the sizes that LLaMA-Factory gives a frame, one after the other."""
    sizes = [size]
    for limit, sign in ((limits["video_max_pixels"], 1), (limits["video_min_pixels"], -1)):
        height, width = sizes[-1]
        if sign * (height * width - limit) > 0:
            scale = math.sqrt(limit / (height * width))
            sizes.append((int(height * scale), int(width * scale)))
    if min(sizes[-1]) < _LEAST_SIDE:
        sizes.append((max(sizes[-1][0], _LEAST_SIDE), max(sizes[-1][1], _LEAST_SIDE)))
    return sizes[1:]


def _from_patches(inputs: Any, processor: Any) -> Pixels:
    """Return the frames that a processor has cut into patches. How it sizes them differs between versions."""
    [(steps, rows, columns)] = inputs["video_grid_thw"].tolist()
    side, merge = processor.patch_size, processor.merge_size
    layout = steps, rows // merge, columns // merge, merge, merge, 3, -1, side, side
    patches = inputs["pixel_values_videos"].reshape(layout).permute(0, 6, 1, 3, 7, 2, 4, 8, 5)
    frames: Pixels = patches.reshape(-1, rows * side, columns * side, 3).byte().numpy()
    return frames

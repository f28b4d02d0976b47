"""Gives vLLM the times that ms-swift's Qwen-VL templates give the model in training, for inference and for rollouts."""

from typing import Any

from packaging.version import Version

from trainfeed.reading import qwen_utils
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original

_TAKES_METADATA = Version(packages.version_of("vllm") or "1") >= Version("0.10")


def add_times(original: Original, template: Any, /, media_type: str, index: int, inputs: Any) -> object:
    """Replace a video's tag, and give its frames their true metadata if they are for vLLM.

    Stock gives Qwen2.5-VL none, although newer versions of vLLM need it. For Qwen3-VL it counts time from the first
    frame that it has read, and training counts from the start of the video.
    """
    tokens = original(template, media_type, index, inputs)
    if template.mode != "vllm" or media_type != "video":
        return tokens
    video = inputs.videos[index]
    if isinstance(video, tuple) and (positions := getattr(video[0], qwen_utils.POSITIONS, None)):
        inputs.videos[index] = video[0], {**video[1], "frames_indices": positions}
    elif template.version == "v2_5" and _TAKES_METADATA and not isinstance(video, tuple):
        # This model takes its frames as evenly spaced.
        fps, count = inputs.mm_processor_kwargs["fps"][-1], len(video)
        inputs.videos[index] = video, {"fps": fps, "total_num_frames": count, "frames_indices": list(range(count))}
        if packages.release("transformers") >= (5, 0):  # it reads the metadata, and refuses a list of rates
            del inputs.mm_processor_kwargs["fps"]
    return tokens

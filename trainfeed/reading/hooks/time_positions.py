"""Gives the video tokens of Qwen2-VL and Qwen2.5-VL the time positions that the models were published with.

transformers 4.57 and 5.6 cut Qwen2.5-VL's seconds between two grids to a whole number, so at 4 fps every frame is at
time 0. In both models, version 5 also starts the text after a video inside that video's positions.
"""

import inspect
from types import ModuleType
from typing import Any

import torch

from trainfeed.runtime.patching import Original, Patches

MODELS = {
    "transformers.models.qwen2_vl.modeling_qwen2_vl": "Qwen2VLModel",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl": "Qwen2_5_VLModel",
}


def install(patches: Patches, module: ModuleType) -> None:
    """Patch the model class in one of the modules in `MODELS`."""
    model = getattr(module, MODELS[module.__name__])
    if hasattr(model, "get_rope_index"):  # the first releases have it elsewhere, and are right
        patches.wrap(model, "get_rope_index", _corrected)


def _corrected(original: Original, model: Any, /, *args: object, **kwargs: object) -> tuple[torch.Tensor, torch.Tensor]:
    """Correct the result of `get_rope_index`. One that is right already stays as it is."""
    positions, deltas = original(model, *args, **kwargs)
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    ids, grids, mask = (given.get(name) for name in ("input_ids", "video_grid_thw", "attention_mask"))
    if ids is None or grids is None:
        return positions, deltas
    seconds, vision = given.get("second_per_grid_ts"), model.config.vision_config
    rate = 1 if model.config.model_type == "qwen2_vl" else vision.tokens_per_second  # Qwen2-VL only counts grids
    videos = zip(grids.tolist(), [1.0] * len(grids) if seconds is None else seconds, strict=False)
    for row, row_ids in enumerate(ids):
        real = torch.arange(len(row_ids), device=ids.device) if mask is None else mask[row].nonzero().ravel()
        own, end = positions[:, row, real], 0
        for start in (row_ids[real] == model.config.video_token_id).nonzero().ravel().tolist():
            if start < end:
                continue
            (steps, height, width), step_s = next(videos)
            area = height * width // vision.spatial_merge_size**2
            times = (torch.arange(steps) * float(step_s) * rate).long().repeat_interleave(area)
            end = start + len(times)
            own[0, start:end] = own[1, start] + times.to(own.device)
            if end < len(real):
                own[:, end:] += own[:, start:end].max() + 1 - own[0, end]
        if end:
            deltas[row] += own.max() - positions[:, row, real].max()
            positions[:, row, real] = own
    return positions, deltas

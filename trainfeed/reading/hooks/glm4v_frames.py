"""Lets GLM-4V tell a video's frames from images, although both use the same token.

Only the start and end tokens of a video tell them apart. The frameworks ignore those when they compute positions, and
the model ignores them when it places the vision tower's output, so it fails on a batch that has both.
"""

import inspect
from types import ModuleType
from typing import Any

import torch

from trainfeed.runtime.patching import Original, Patches

MODELS = {
    f"transformers.models.{family}.modeling_{family}": model
    for family, model in (("glm4v", "Glm4vModel"), ("glm4v_moe", "Glm4vMoeModel"), ("glm46v", "Glm46VModel"))
}
_VIDEO = 2  # in mm_token_type_ids


def install(patches: Patches, module: ModuleType) -> None:
    """Patch the model class in one of the modules in `MODELS`."""
    model = getattr(module, MODELS[module.__name__])
    patches.wrap(model, "get_rope_index", _positions)
    if hasattr(model, "get_placeholder_mask"):
        patches.wrap(model, "get_placeholder_mask", _placeholders)


def _is_in_a_video(config: Any, ids: torch.Tensor) -> torch.Tensor:
    return (ids == config.video_start_token_id).cumsum(-1) > (ids == config.video_end_token_id).cumsum(-1)


def _positions(original: Original, model: Any, /, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    ids, types = call.arguments.get("input_ids"), call.arguments.get("mm_token_type_ids")
    if ids is not None and types is not None and call.arguments.get("video_grid_thw") is not None:
        call.arguments["mm_token_type_ids"] = types.masked_fill((types > 0) & _is_in_a_video(model.config, ids), _VIDEO)
    return original(*call.args, **call.kwargs)


def _placeholders(
    original: Original, model: Any, /, input_ids: torch.Tensor | None, *args: object, **kwargs: object
) -> object:
    """Hide the tokens of the kind of media that is not being placed."""
    has_images, has_videos = (kwargs.get(name) is not None for name in ("image_features", "video_features"))
    if input_ids is not None and has_images != has_videos:
        input_ids = input_ids.masked_fill(_is_in_a_video(model.config, input_ids) == has_images, 0)
    return original(model, input_ids, *args, **kwargs)

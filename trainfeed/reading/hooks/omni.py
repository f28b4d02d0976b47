"""Fixes Qwen2.5-Omni and Qwen3-Omni in transformers. Both frameworks need these fixes."""

import functools
import inspect
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainfeed.reading import recording
from trainfeed.runtime.patching import Original, Patches


def install(patches: Patches) -> None:
    """Patch the Omni models and Whisper's feature extractor when they are imported."""

    def wrap(owner: str, method: str, wrapper: Original, module: ModuleType) -> None:
        patches.wrap(getattr(module, owner), method, wrapper)

    for module, owner in (("qwen2_5_omni", "Qwen2_5Omni"), ("qwen3_omni_moe", "Qwen3OmniMoe")):
        patch = functools.partial(wrap, f"{owner}ThinkerForConditionalGeneration", "get_rope_index", _video_by_video)
        patches.when_imported(f"transformers.models.{module}.modeling_{module}", patch)
    patch = functools.partial(wrap, "WhisperFeatureExtractor", "__call__", _record_cuts)
    patches.when_imported("transformers.models.whisper.feature_extraction_whisper", patch)


def _record_cuts(original: Original, extractor: Any, /, raw_speech: object, *args: object, **kwargs: Any) -> object:
    """Report a row as cut if the feature extractor drops the end of its sound, which it does silently."""
    limit, rate = kwargs.get("max_length") or extractor.n_samples, extractor.sampling_rate
    for sound in raw_speech if isinstance(raw_speech, list) and kwargs.get("truncation", True) else ():
        if isinstance(sound, np.ndarray) and len(sound) > limit + rate / 10:  # encoders add a little at the end
            detail = f"it has {len(sound) / rate:.1f} s of sound, and the model takes only the first {limit / rate:g} s"
            recording.current().cuts.append(f"{detail}. Split the row into segments with #t=START,END")
    return original(extractor, raw_speech, *args, **kwargs)


def _video_by_video(original: Original, model: Any, /, *args: object, **kwargs: object) -> object:
    """Call `get_rope_index` for one image or video at a time, with the text and audio up to the next one.

    With `use_audio_in_video`, it takes a video without sound for text, and gives later videos the wrong grids.
    """
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if any(given.get(name) is None for name in ("input_ids", "video_grid_thw", "attention_mask", "second_per_grids")):
        return original(model, *args, **kwargs)
    config, rows, deltas = model.config, [], []
    given["second_per_grids"] = torch.as_tensor(given["second_per_grids"]).float().cpu()
    for ids, real in zip(given["input_ids"], given["attention_mask"] == 1, strict=True):
        part_numbers, offset = (real & (ids == config.vision_start_token_id)).cumsum(0).clamp(min=1), 0
        for number in part_numbers.unique().tolist():
            tokens = ids[inside := real & (part_numbers == number)]
            after_start = tokens[1:][tokens[:-1] == config.vision_start_token_id].tolist()
            has_sound = config.audio_start_token_id in after_start
            part = {"input_ids": ids[None], "attention_mask": inside[None].long(), "use_audio_in_video": has_sound}
            positions = original(**{**given, **part})[0][:, 0]
            rows += [positions] if number == 1 else []
            own = positions[:, inside]
            if has_sound:
                _follow_tokens(model, own, tokens, given["video_grid_thw"], given["second_per_grids"][0])
            rows[-1][:, inside], offset = own + offset, offset + own[0, -1] + 1
            videos = has_sound or config.video_token_id in after_start
            used = {"video_grid_thw": videos, "second_per_grids": videos}
            used["image_grid_thw"] = config.image_token_id in after_start
            used["audio_seqlens"] = (tokens == config.audio_start_token_id).sum()
            given.update({name: given[name][int(count) :] for name, count in used.items() if count})
        deltas.append(rows[-1][:, real].max() + 1 - real.sum())
    return torch.stack(rows, dim=1), torch.stack(deltas)[:, None]


def _follow_tokens(model: Any, positions: torch.Tensor, ids: torch.Tensor, grid: torch.Tensor, step_s: object) -> None:
    """Set the positions of a video and its sound by token. The model guesses their order, and can round a tie wrong."""
    is_video, is_audio = ids == model.config.video_token_id, ids == model.config.audio_token_id
    first = int(is_video.nonzero()[0])
    start, end = positions[0, first].item(), first + int((is_video | is_audio)[first:].cumprod(0).sum())
    sound = first + is_audio[first:end].nonzero().ravel()
    positions[:, sound] = start + torch.arange(len(sound)).to(positions)
    times = torch.arange(grid[0, 0].item()) * step_s * model.config.position_id_per_seconds
    frames = model.get_llm_pos_ids_for_vision(start, 0, model.spatial_merge_size, times, grid[:, 1], grid[:, 2])
    positions[:, is_video] = frames.to(positions)

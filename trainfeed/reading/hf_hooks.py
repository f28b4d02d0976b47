"""Patches transformers, as the table in `reading.session` lists.

Our reader goes in its table of video decoders, which every processor uses when it is given paths. The rest fixes how
some model families handle video tokens.
"""

import functools
import inspect
from types import ModuleType
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch

from trainfeed.reading import recording
from trainfeed.reading.reader import Reader
from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources.source import SourceLike

_RETURN_TENSORS = ("torchvision", "torchcodec")  # channels first; the others return arrays, channels last
_YOUTUBE = ("www.youtube.com", "youtube.com")  # transformers fetches these with yt-dlp
_MODELING = "transformers.models.{0}.modeling_{0}"
_VIDEO = 2  # in mm_token_type_ids


class _Forwarded(str):
    """Carries a video's name through `load_video` to our decoder, as the path of a file that is always there.

    Otherwise `load_video` refuses a file during an outage, and downloads a URL whatever the server's status.
    """

    video: str


def install(patches: Patches, reader: Reader) -> None:
    """Make transformers use our reader, and fix Qwen2-VL, Qwen2.5-VL and GLM-4V, as their modules are imported."""
    patches.when_imported("transformers.video_utils", functools.partial(_patch_decoders, patches, reader))
    patches.when_imported("transformers.video_processing_utils", functools.partial(_patch_processors, patches))
    for family, name in (("qwen2_vl", "Qwen2VLModel"), ("qwen2_5_vl", "Qwen2_5_VLModel")):
        # Their first releases have `get_rope_index` elsewhere, and are right.
        patches.wrap_on_import(_MODELING.format(family), f"{name}.get_rope_index", _qwen_positions, is_optional=True)
    for family, name in (("glm4v", "Glm4vModel"), ("glm4v_moe", "Glm4vMoeModel"), ("glm46v", "Glm46VModel")):
        module = _MODELING.format(family)
        patches.wrap_on_import(module, f"{name}.get_rope_index", _glm_positions)
        steps = _glm_frames_as_images, _glm_placeholders
        patches.wrap_on_import(module, f"{name}.get_placeholder_mask", *steps, is_optional=True)


def install_omni(patches: Patches) -> None:
    """Patch the Omni models and Whisper's feature extractor when they are imported. Only the adapters call this."""
    for family, prefix in (("qwen2_5_omni", "Qwen2_5Omni"), ("qwen3_omni_moe", "Qwen3OmniMoe")):
        method = f"{prefix}ThinkerForConditionalGeneration.get_rope_index"
        patches.wrap_on_import(_MODELING.format(family), method, _omni_positions)
    whisper = "transformers.models.whisper.feature_extraction_whisper"
    patches.wrap_on_import(whisper, "WhisperFeatureExtractor.__call__", _record_cuts)


def _patch_decoders(patches: Patches, reader: Reader, module: ModuleType) -> None:
    """Replace every decoder in `transformers.video_utils` with our reader."""

    def decode(name: str, /, video_path: SourceLike, sample_indices_fn: Original, **kwargs: object) -> object:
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
        if name in _RETURN_TENSORS:
            return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), metadata
        return pixels, metadata

    decoders = require(module, "VIDEO_DECODERS")
    for name in list(decoders):
        patches.register(decoders, name, functools.partial(decode, name))
    ours = dict(decoders)

    def forward(original: Original, /, video: object, *args: object, **kwargs: object) -> object:
        # A decoder that someone has registered since would not understand it.
        if isinstance(video, str) and decoders == ours and urlparse(video).netloc not in _YOUTUBE:
            forwarded = _Forwarded(__file__)
            forwarded.video = video
            return original(forwarded, *args, **kwargs)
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


def _qwen_positions(original: Original, model: Any, /, *args: object, **kwargs: object) -> object:
    """Return the time positions that Qwen2-VL and Qwen2.5-VL were published with. Right ones stay as they are.

    transformers 4.57 and 5.6 cut Qwen2.5-VL's seconds between two grids to a whole number, so at 4 fps every frame is
    at time 0. In both models, version 5 also starts the text after a video inside that video's positions.
    """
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


def _is_in_a_video(config: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return which tokens are between a video's start and end tokens.

    GLM-4V uses the same token for frames and images, so nothing else tells them apart.
    """
    return (ids == config.video_start_token_id).cumsum(-1) > (ids == config.video_end_token_id).cumsum(-1)


def _glm_positions(original: Original, model: Any, /, *args: object, **kwargs: object) -> object:
    """Mark the tokens of a video's frames as video. The frameworks mark them as images."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    ids, types = call.arguments.get("input_ids"), call.arguments.get("mm_token_type_ids")
    if ids is not None and types is not None and call.arguments.get("video_grid_thw") is not None:
        call.arguments["mm_token_type_ids"] = types.masked_fill((types > 0) & _is_in_a_video(model.config, ids), _VIDEO)
    return original(*call.args, **call.kwargs)


def _glm_frames_as_images(original: Original, model: Any, /, input_ids: Any, *args: object, **kwargs: Any) -> object:
    """Let GLM-4V generate from frames that come as images, as they do in ms-swift.

    Where no video seems to start, the places of its frames count as those of images.
    """
    images = kwargs.get("image_features")
    if input_ids is not None and images is not None and len(images) == (input_ids == model.config.image_token_id).sum():
        input_ids = input_ids.masked_fill(input_ids == model.config.video_start_token_id, 0)
    return original(model, input_ids, *args, **kwargs)


def _glm_placeholders(
    original: Original, model: Any, /, input_ids: torch.Tensor | None, *args: object, **kwargs: object
) -> object:
    """Hide the tokens of the kind of media that is not being placed, or the model fails on a batch with both."""
    has_images, has_videos = (kwargs.get(name) is not None for name in ("image_features", "video_features"))
    if input_ids is not None and has_images != has_videos:
        input_ids = input_ids.masked_fill(_is_in_a_video(model.config, input_ids) == has_images, 0)
    return original(model, input_ids, *args, **kwargs)


def _record_cuts(original: Original, extractor: Any, /, raw_speech: object, *args: object, **kwargs: Any) -> object:
    """Report a row as cut if the feature extractor drops the end of its sound, which it does silently."""
    limit, rate = kwargs.get("max_length") or extractor.n_samples, extractor.sampling_rate
    for sound in raw_speech if isinstance(raw_speech, list) and kwargs.get("truncation", True) else ():
        if isinstance(sound, np.ndarray) and len(sound) > limit + rate / 10:  # encoders add a little at the end
            detail = f"it has {len(sound) / rate:.1f} s of sound, and the model takes only the first {limit / rate:g} s"
            recording.current().cuts.append(f"{detail}. Split the row into segments with #t=START,END")
    return original(extractor, raw_speech, *args, **kwargs)


def _omni_positions(original: Original, model: Any, /, *args: object, **kwargs: object) -> object:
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

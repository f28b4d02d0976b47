"""Uses the model's own processor to encode the media that one of ms-swift's templates cannot.

Those of GLM-4V and LLaVA-OneVision refuse video, that of InternVL-hf fails on a second video, and that of
LLaVA-NeXT-Video leaves one token for a whole video or image. Each gets a first try, so a fixed template is left alone.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from packaging.version import Version

from swift_ext.modules import swift_module
from trainfeed.errors import SettingsError
from trainfeed.rows.row_errors import is_a_bad_row
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original

Encoded = dict[str, Any]
_FAILS_FOR, _IS_OURS = "_trainfeed_fails_for", "_trainfeed_encodes"  # attributes of a template, and of a row's inputs
_MARKS = {"image": -100, "video": -200}  # tokens that stand for media until they are expanded
_MEDIA_INPUTS = ("pixel_values", "image_sizes", "image_grid_thw", "pixel_values_videos")


def _name_or_frames(video: object) -> Any:
    """Leave a file to the processor, which reads only the frames that it samples."""
    return swift_module("vision").load_video_hf([video])[0][0] if isinstance(video, list) else video


def _llava_frames(video: object) -> object:
    """Read a video as ms-swift does for LLaVA. A short one repeats frames, because a batch's videos are stacked."""
    vision = swift_module("vision")
    frames = _name_or_frames(video) if isinstance(video, list) else vision.load_video_llava(video)
    return frames[np.linspace(0, len(frames) - 1, vision.get_env_args("num_frames", int, 16)).round().astype(int)]


class _Format(NamedTuple):
    image: str  # the text that the processor expands
    video: str
    read: Callable[[object], object] = _name_or_frames


_LLAVA = _Format("<image>\n", "<video>\n", _llava_frames)
FORMATS = {
    "GLM4VTemplate": _Format(
        "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
    ),
    "InternvlhfTemplate": _Format("<IMG_CONTEXT>\n", "<video>\n"),
    "LlavaVideoHfTemplate": _LLAVA,
    "LlavaOneVisionHfTemplate": _LLAVA,
}


def refuse_packing(original: Original, pipeline: Any, /, **kwargs: object) -> object:
    """Raise, before the model loads, the error about packing that ms-swift would raise after it."""
    args = pipeline.args
    if (args.packing or args.padding_free) and args.model_meta.is_multimodal:
        template = getattr(swift_module("templates").TEMPLATE_MAPPING.get(args.template), "template_cls", None)
        cannot = f"ms-swift cannot use packing or padding_free with the {args.template} template"
        if not getattr(template, "support_padding_free", True):
            raise SettingsError(f"{cannot}. Remove those settings.")
        is_qwen3_5 = any(parent.__name__ == "Qwen3_5Template" for parent in getattr(template, "__mro__", ()))
        is_old = Version(transformers.__version__) < Version("5.9") and packages.version_of("swift") == "4.6.0"
        if is_qwen3_5 and is_old and args.sequence_parallel_size <= 1 and not hasattr(args, "micro_batch_size"):
            raise SettingsError(f"{cannot} before transformers 5.9. Upgrade transformers, or remove those settings.")
    return original(pipeline, **kwargs)


def encode(original: Original, template: Any, /, inputs: Any) -> Encoded:
    """Encode a row with the template, or with the model's processor where the template fails on such media."""
    if type(template).__name__ not in FORMATS or not (inputs.videos or inputs.images):
        encoded: Encoded = original(template, inputs)
        return encoded
    fails_for, videos = vars(template).setdefault(_FAILS_FOR, set()), min(len(inputs.videos), 2)
    own = copy.copy(inputs)  # a template changes what it is given
    vars(own).update({name: copy.deepcopy(getattr(inputs, name)) for name in ("messages", "videos", "objects")})
    own.images = list(inputs.images)
    if videos not in fails_for:
        try:
            if _tokens_match_pixels(template, encoded := original(template, inputs), own):
                return encoded
        except Exception as error:
            if is_a_bad_row(error) or not videos:
                raise
    encoded = _encode_with_the_processor(template, own)
    fails_for.add(videos)
    return encoded


def _tokens_match_pixels(template: Any, encoded: Encoded, inputs: Any) -> bool:
    ids, processor, token_id = encoded["input_ids"], template.processor, template.tokenizer.convert_tokens_to_ids
    if FORMATS[type(template).__name__] is _LLAVA:
        return bool(sum(map(ids.count, token_id(["<image>", "<video>"]))) > len(inputs.images) + len(inputs.videos))
    if type(template).__name__ == "InternvlhfTemplate":
        return bool(ids.count(token_id("<IMG_CONTEXT>")) == len(encoded["pixel_values"]) * processor.image_seq_length)
    return True


def replace_tag(original: Original, template: object, /, media_type: str, index: int, inputs: object) -> object:
    """Replace a media tag with our own marker, in a row that the model's processor is to expand."""
    if hasattr(inputs, _IS_OURS) and media_type in _MARKS:
        return [[_MARKS[media_type]]]
    return original(template, media_type, index, inputs)


def _encode_with_the_processor(template: Any, inputs: Any) -> Encoded:
    setattr(inputs, _IS_OURS, True)
    form, encoded = FORMATS[type(template).__name__], swift_module("template").Template._encode(template, inputs)
    images, videos, tensors = iter(inputs.images), iter(inputs.videos), defaultdict(list)
    ids, labels, scale = encoded["input_ids"], encoded["labels"], encoded.get("loss_scale")
    places, expansions = [at for at, token in enumerate(ids) if token in _MARKS.values()], []
    for at in places:  # in the order of the tokens, since some families have one tensor for both kinds
        if ids[at] == _MARKS["image"]:
            media = {"text": [form.image], "images": [next(images)]}
        else:
            media = {"text": [form.video], "videos": [form.read(next(videos))]}
        processed = template.processor(**media, add_special_tokens=False, return_tensors="pt")
        expansions.append(processed["input_ids"][0].tolist())
        if "video_grid_thw" in processed:  # GLM-4V's frames have an image's tokens, where ms-swift places only images
            [(frames, height, width)] = processed.pop("video_grid_thw").tolist()
            processed["image_grid_thw"] = torch.tensor([[1, height, width]] * frames)
            processed["pixel_values"] = processed.pop("pixel_values_videos")
        for name, value in processed.to(template.model_info.torch_dtype).items():
            if name in _MEDIA_INPUTS:
                # LLaVA's images have different numbers of tiles, and its model also takes them as one list.
                tensors[name].append(value[0] if name == "pixel_values" and value.dim() == 5 else value)
    ids, labels, scale = template._extend_tokens(ids, labels, scale, places, expansions.__getitem__)
    media_inputs = {name: torch.cat(values) for name, values in tensors.items()}
    return {**encoded, **media_inputs, "input_ids": ids, "labels": labels, "loss_scale": scale}


def whole_positions(original: Original, /, *args: object, **kwargs: object) -> object:
    """Round Qwen3-Omni's positions down. ms-swift does so in training, but not when it generates."""
    return tuple(each.floor() for each in original(*args, **kwargs))

"""Patches Qwen's processors to keep pixels in uint8 as long as possible. The resulting floats equal the stock ones."""

import functools
from types import ModuleType
from typing import Any

import torch

from trainfeed.reading import recording
from trainfeed.reading.uint8.tensor import SCALING, UNSCALED, FloatConversion, LightPixels, PixelChunk
from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches

PROCESSORS = {"qwen2_vl": "Qwen2VLVideoProcessor", "qwen3_vl": "Qwen3VLVideoProcessor"}
_IMAGE_MODULE = "transformers.models.qwen2_vl.image_processing_qwen2_vl"  # all the Qwen-VL families use it


def install(patches: Patches) -> None:
    """Patch Qwen's video and image processors when they are imported."""

    def patch_videos(name: str, module: ModuleType) -> None:
        kind = require(module, name)
        patches.wrap(kind, "_preprocess", functools.partial(_videos, kind))

    def patch_images(module: ModuleType) -> None:
        kind = require(module, "Qwen2VLImageProcessor")
        if hasattr(kind, "rescale_and_normalize"):  # before transformers 5 this class works in NumPy
            patches.wrap(kind, "_preprocess", functools.partial(_images, kind))

    for family, name in PROCESSORS.items():
        module = f"transformers.models.{family}.video_processing_{family}"
        patches.when_imported(module, functools.partial(patch_videos, name))
    patches.when_imported(_IMAGE_MODULE, patch_images)


def _is_supported(media: list[torch.Tensor], options: dict[str, Any]) -> bool:
    is_rgb = all(torch.is_tensor(one) and one.dtype == torch.uint8 and one.shape[-3] == 3 for one in media)
    if not media or not is_rgb or not all(one.is_cpu or one.is_meta for one in media):
        return False
    return all(name in options for name in SCALING) and bool(options["do_normalize"])


def _may_be_light(conversion: FloatConversion) -> bool:
    gives_tensors = conversion.options.get("return_tensors") in (None, "pt")
    return recording.current().light and gives_tensors and type(conversion.processor) is conversion.kind


def _videos(
    kind: type, original: Original, processor: object, /, videos: list[torch.Tensor], *args: object, **options: Any
) -> Any:
    if args or not _is_supported(videos, options):
        return original(processor, videos, *args, **options)
    conversion, unscaled = FloatConversion(kind, processor, options, "pixel_values_videos"), {**options, **UNSCALED}
    if any(video.is_meta for video in videos):  # only shapes are needed
        videos = [video.to("meta") for video in videos]
    # Resizing is done here, because a device's kernel would give other values.
    if options.get("do_resize", True) or options.get("return_tensors") not in (None, "pt"):
        result = original(processor, videos, **unscaled)
        return _with_pixels(result, [torch.as_tensor(result[conversion.key])], conversion)
    return _with_pixels(original(processor, [video.to("meta") for video in videos], **unscaled), videos, conversion)


def _images(
    kind: type, original: Original, processor: object, /, images: list[torch.Tensor], *args: object, **options: Any
) -> Any:
    conversion = FloatConversion(kind, processor, options, "pixel_values")
    if args or not _may_be_light(conversion) or not _is_supported(images, options):
        return original(processor, images, *args, **options)
    result = original(processor, images, **{**options, **UNSCALED})
    return _with_pixels(result, [result[conversion.key]], conversion)


def _with_pixels(result: Any, data: list[torch.Tensor], conversion: FloatConversion) -> Any:
    """Put the pixels made from `data` into `result`, the processor's unscaled output, as `LightPixels` or floats."""
    unscaled = result[conversion.key]
    pixels = LightPixels([PixelChunk(one, conversion) for one in data], unscaled.shape)
    if _may_be_light(conversion):
        result[conversion.key] = pixels
    else:
        result[conversion.key] = pixels.floats() if torch.is_tensor(unscaled) else pixels.floats().numpy()
    return result

"""Implements `light_batches`: Qwen-VL pixels stay in uint8 until they reach the device.

`LightPixels` has the floats' shape and dtype. It stays in uint8 ("light") while it is concatenated, cast, moved, pinned
or sent to another process. Any other use converts it first, so no code can see a pixel that is not normalised.
`install` makes Qwen's processors create these tensors. The resulting floats equal the stock ones. A video that a
batch holds several times, as a preference pair does, is one chunk, which is processed, sent and moved once.

A worker reads frames straight into the shared memory in which its batch will travel. Otherwise they are read into new
pages and copied into other new pages, and new pages cost more than a cached read. The memory is a file without a name,
so it is freed when its last user ends in any way, and takes no room in /dev/shm.
"""

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, BinaryIO, ClassVar, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from trainfeed.reading import recording
from trainfeed.reading.cache.frame_cache import gather_private
from trainfeed.runtime import machine
from trainfeed.runtime.batch_transfer import memory_file
from trainfeed.runtime.packages import require
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.convert import Pixels

SCALING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
UNSCALED = {"do_rescale": False, "do_normalize": False}
# How many values are converted at a time. On a CPU they should fit in its cache; an accelerator prefers few launches.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 25
_CHANNELS = 3
_JOINS = (torch.cat, torch.concat, torch.concatenate)
_COPIES = (torch.Tensor.detach, torch.Tensor.clone)
_SAMPLED_VALUES = 64
_METADATA_CALLS = (
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "element_size", "is_floating_point")),
    torch.is_floating_point,
    torch.numel,
)
# One processor of each class. A processor copies its mean to the device the first time, and waits for that. Each batch
# from a worker brings a new copy of the processor, which would wait again.
_DEVICE_SCALERS: dict[type, Any] = {}
B = TypeVar("B")
T = TypeVar("T")
PROCESSORS = {"qwen2_vl": "Qwen2VLVideoProcessor", "qwen3_vl": "Qwen3VLVideoProcessor"}
_IMAGE_MODULE = "transformers.models.qwen2_vl.image_processing_qwen2_vl"  # all the Qwen-VL families use it


@dataclass(frozen=True)
class FloatConversion:
    """Holds the arguments of one call to a Qwen processor's `_preprocess`, so that it can be finished later."""

    kind: Any  # the class whose method it is. `processor` may be of a subclass, which does more
    processor: Any
    options: Mapping[str, Any]
    key: str  # the key of the pixels in its result

    def cut(self, frames: torch.Tensor) -> torch.Tensor:
        """Cut frames into patches, without scaling them."""
        if not frames.is_cpu:
            return self.cut_on_device(frames)
        result = self.kind._preprocess(self.processor, [frames], **{**self.options, **UNSCALED})
        return torch.as_tensor(result[self.key])

    def cut_on_device(self, frames: torch.Tensor) -> torch.Tensor:
        """Cut the same patches in two steps. The processor's one step has 10 dimensions, and Ascend allows 8."""
        depth, side, merge = (self.options[name] for name in ("temporal_patch_size", "patch_size", "merge_size"))
        if missing := -len(frames) % depth:
            frames = torch.cat([frames, *[frames[-1:]] * missing])
        block = merge * side  # the side of the patches that are merged into one token
        blocks = frames.unflatten(3, (-1, block)).unflatten(2, (-1, block)).unflatten(0, (-1, depth))
        blocks = blocks.permute(0, 3, 5, 2, 1, 4, 6).reshape(-1, _CHANNELS * depth, merge, side, merge, side)
        return blocks.permute(0, 2, 4, 1, 3, 5).reshape(-1, _CHANNELS * depth * side * side)

    def scale(self, patches: torch.Tensor) -> torch.Tensor:
        """Rescale and normalise uint8 patches into floats."""
        by_channel = patches.reshape(len(patches), _CHANNELS, 1, -1)
        processor = self.processor if patches.is_cpu else _DEVICE_SCALERS.setdefault(self.kind, self.processor)
        scaled = processor.rescale_and_normalize(by_channel, *(self.options[name] for name in SCALING))
        return scaled.reshape(patches.shape)


@dataclass(frozen=True, eq=False)
class PixelChunk:
    """Holds uint8 pixels: either patches, or a video's frames as (T, 3, H, W) that are not yet cut into patches."""

    data: torch.Tensor
    conversion: FloatConversion

    def gives_same_floats(self, other: "PixelChunk") -> bool:
        """Return whether two chunks on the host are equal, and will be converted in the same way."""
        own, others = ((one.kind, repr(one.options)) for one in (self.conversion, other.conversion))
        return self is other or (own == others and _are_equal(self.data, other.data))

    def floats(self) -> Iterator[torch.Tensor]:
        """Yield the normalised patches, a few at a time."""
        values = _CPU_CHUNK if self.data.is_cpu else _DEVICE_CHUNK
        for patches in self._patches(values):
            yield from map(self.conversion.scale, patches.split(max(values // patches.shape[1], 1)))

    def _patches(self, values: int) -> Iterator[torch.Tensor]:
        if self.data.dim() == 2:
            yield self.data
            return
        # Patches are ordered by time first, so a long video can be cut a few frames at a time, in little memory.
        depth = self.conversion.options["temporal_patch_size"]
        frames = depth * max(values // (depth * self.data[0].numel()), 1)
        yield from map(self.conversion.cut, self.data.split(frames))


class LightPixels(torch.Tensor):
    """A tensor subclass that looks like a processor's float pixels, but holds uint8 chunks."""

    _parts: tuple[PixelChunk, ...]  # empty once it has been turned into `_floats`
    _casts: tuple[torch.dtype, ...]  # each type that it has had. Going through a narrow one loses bits
    _floats: torch.Tensor | None
    on_floats: ClassVar[Callable[[torch.Tensor], None] | None] = None  # is given the floats of each video

    def __new__(
        cls, parts: Sequence[PixelChunk], shape: Sequence[int], casts: Sequence[torch.dtype] = (torch.float32,)
    ) -> "LightPixels":
        pixels = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=casts[-1], device=parts[0].data.device)
        pixels._parts, pixels._casts, pixels._floats = tuple(parts), tuple(casts), None
        return pixels

    @property
    def is_light(self) -> bool:
        """Return whether the pixels are still in uint8."""
        return self._floats is None

    @property
    def held_bytes(self) -> int:
        """Return the number of bytes that the pixels take now, as uint8 or as floats."""
        return sum(part.data.numel() for part in set(self._parts)) if self._floats is None else self._floats.nbytes

    @property
    def is_video(self) -> bool:
        """Return whether it holds videos that are still in uint8."""
        return any(part.conversion.key == "pixel_values_videos" for part in self._parts)

    @property
    def has_repeats(self) -> bool:
        """Return whether it holds a picture more than once. The repeats take no memory while it is in uint8."""
        return len(set(self._parts)) < len(self._parts)

    def floats(self) -> torch.Tensor:
        """Return a plain float tensor on the same device. It is not kept, so it is freed when the caller is done."""
        if self._floats is not None:
            return self._floats
        result, start = _empty(self.shape, self.dtype, self.device), 0
        for part in () if self.is_meta else self._parts:
            for chunk in part.floats():
                for dtype in self._casts:
                    chunk = chunk.to(dtype)
                result[start : start + len(chunk)] = chunk
                start += len(chunk)
        if LightPixels.on_floats and self.is_video:
            LightPixels.on_floats(result)
        return result

    def _materialize(self) -> torch.Tensor:
        """Convert to floats and keep them from now on, since the caller may write to them."""
        self._floats, self._parts = self.floats(), ()
        return self._floats

    def _with_data(self, change: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype) -> "LightPixels":
        changed = {part: dataclasses.replace(part, data=change(part.data)) for part in dict.fromkeys(self._parts)}
        parts = [changed[part] for part in self._parts]
        return LightPixels(parts, self.shape, self._casts if dtype == self.dtype else (*self._casts, dtype))

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        target = torch.empty(0, 0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not self.is_light or not target.is_floating_point():
            return self._materialize().to(*args, **kwargs)
        if (target.device, target.dtype) == (self.device, self.dtype) and not kwargs.get("copy"):
            return self
        # Copies run in order, so waiting for the last part is enough: one wait, as for the floats.
        waits = iter([False] * (len(set(self._parts)) - 1) + [not kwargs.get("non_blocking")])
        return self._with_data(lambda data: data.to(target.device, non_blocking=not next(waits)), target.dtype)

    def pin_memory(self, *args: object, **kwargs: object) -> torch.Tensor:
        if not self.is_light:
            return self._materialize().pin_memory(*args, **kwargs)
        return self._with_data(lambda data: data.pin_memory(*args, **kwargs), self.dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        if not self.is_light:
            return torch.as_tensor, (self._floats,)
        return LightPixels, (self._parts, tuple(self.shape), self._casts)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA_CALLS and args[0].is_light:
            return super().__torch_function__(function, types, args, kwargs)
        if function in _COPIES and len(args) == 1 and not kwargs and args[0].is_light:
            return args[0]._with_data(lambda data: data, args[0].dtype)  # nothing ever writes to a chunk
        if function in _JOINS and (joined := _joined(*args, **kwargs)) is not None:
            return joined
        return _on_floats(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Handle the few calls that bypass `__torch_function__`, such as `torch.tensor`."""
        return _on_floats(function, args, kwargs or {})


def _on_floats(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(LightPixels, LightPixels._materialize, (args, kwargs))
    return function(*args, **kwargs)


def _joined(tensors: Sequence[torch.Tensor], dim: object = 0, **others: object) -> LightPixels | None:
    """Concatenate along the first dimension without converting. Return None unless all are in uint8 and alike."""
    if dim != 0 or others or not all(is_light(one) for one in tensors):
        return None
    if len({(one.shape[1], one.device, one._casts) for one in tensors}) != 1:
        return None
    parts = [part for one in tensors for part in one._parts]
    if tensors[0].is_cpu:
        parts = [parts[first] for first in _first_equals(parts, PixelChunk.gives_same_floats)]
    return LightPixels(parts, (sum(map(len, tensors)), tensors[0].shape[1]), tensors[0]._casts)


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks the kernel for huge pages, so filling an array of this size takes fewer page faults.
    return torch.frombuffer(np.empty(math.prod(shape) * dtype.itemsize, np.uint8), dtype=dtype).view(shape)


def is_light(value: object) -> bool:
    """Return whether `value` is a `LightPixels` that is still in uint8."""
    return isinstance(value, LightPixels) and value.is_light


def with_floats(batch: B, device: torch.device | None = None, keeps_repeats: bool = False) -> B:
    """Return `batch` with plain floats, made on `device` or where the bytes are. `batch` itself stays in uint8.

    With `keeps_repeats`, pixels that hold a picture twice are only moved, so that `select` can convert it once.
    """
    if not isinstance(batch, MutableMapping) or not any(isinstance(value, LightPixels) for value in batch.values()):
        return batch
    plain = copy.copy(batch)
    for name, value in batch.items():
        if isinstance(value, LightPixels):
            moved = value.to(device, non_blocking=True) if device and value.is_light else value
            plain[name] = moved.clone() if keeps_repeats and moved.has_repeats else moved.floats()
    return plain


def find_repeats(pixels: torch.Tensor, grids: list[list[int]]) -> list[int]:
    """Return, for each picture in a batch's pixels, the number of the first that has the same values."""
    if _has_a_chunk_each(pixels, grids):
        return [pixels._parts.index(part) for part in pixels._parts]
    pictures = pixels.split(list(map(math.prod, grids)))
    # A few values tell most pictures apart, with one wait for the device.
    samples = torch.stack([_sample(picture) for picture in pictures]).tolist()
    return _first_equals(range(len(grids)), lambda a, b: samples[a] == samples[b] and pictures[a].equal(pictures[b]))


def select(pixels: torch.Tensor, grids: list[list[int]], numbers: list[int]) -> torch.Tensor:
    """Return the floats of some of the pictures in a batch's pixels."""
    sizes = list(map(math.prod, grids))
    if _has_a_chunk_each(pixels, grids):
        shape = sum(sizes[number] for number in numbers), pixels.shape[1]
        return LightPixels([pixels._parts[number] for number in numbers], shape, pixels._casts).floats()
    pictures = pixels.split(sizes)
    return torch.cat([pictures[number] for number in numbers])


def _has_a_chunk_each(pixels: torch.Tensor, grids: list[list[int]]) -> bool:
    return is_light(pixels) and len(pixels._parts) == len(grids)  # no picture is split among chunks


def _first_equals(items: Sequence[T], are_equal: Callable[[T, T], bool]) -> list[int]:
    """Return, for each item, the number of the first that equals it."""
    firsts: list[int] = []
    for at, item in enumerate(items):
        firsts.append(next((first for first in dict.fromkeys(firsts) if are_equal(items[first], item)), at))
    return firsts


def _sample(values: torch.Tensor) -> torch.Tensor:
    """Return a few values, from all over a tensor."""
    return values.take(torch.arange(_SAMPLED_VALUES, device=values.device) * (values.numel() // _SAMPLED_VALUES - 1))


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compare pixels on the host. Different ones are usually told apart without reading them whole."""
    is_comparable = one.shape == other.shape and one.is_cpu and other.is_cpu
    return is_comparable and _sample(one).equal(_sample(other)) and one.equal(other)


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
    firsts = _first_equals(videos, _are_equal)
    # Resizing is done here, because a device's kernel would give other values.
    resizes = options.get("do_resize", True) or options.get("return_tensors") not in (None, "pt")
    if resizes and (len(set(firsts)) == len(videos) or not _may_be_light(conversion)):
        result = original(processor, videos, **unscaled)
        return _with_pixels(result, [PixelChunk(torch.as_tensor(result[conversion.key]), conversion)], conversion)
    chunks = {}
    for at in dict.fromkeys(firsts):
        data = original(processor, [videos[at]], **unscaled)[conversion.key] if resizes else videos[at]
        chunks[at] = PixelChunk(data, conversion)
    shapes = original(processor, [video.to("meta") for video in videos], **unscaled)
    return _with_pixels(shapes, [chunks[at] for at in firsts], conversion)


def _images(
    kind: type, original: Original, processor: object, /, images: list[torch.Tensor], *args: object, **options: Any
) -> Any:
    conversion = FloatConversion(kind, processor, options, "pixel_values")
    if args or not _may_be_light(conversion) or not _is_supported(images, options):
        return original(processor, images, *args, **options)
    result = original(processor, images, **{**options, **UNSCALED})
    return _with_pixels(result, [PixelChunk(result[conversion.key], conversion)], conversion)


def _with_pixels(result: Any, chunks: list[PixelChunk], conversion: FloatConversion) -> Any:
    """Put the pixels made from `chunks` into `result`, the processor's unscaled output, as `LightPixels` or floats."""
    unscaled = result[conversion.key]
    pixels = LightPixels(chunks, unscaled.shape)
    if _may_be_light(conversion):
        result[conversion.key] = pixels
    else:
        result[conversion.key] = pixels.floats() if torch.is_tensor(unscaled) else pixels.floats().numpy()
    return result


def can_share_memory() -> bool:
    """Return whether this process is a loader worker that can create memory files, as on Linux."""
    return hasattr(os, "memfd_create") and machine.loader_workers() > 0


def allocate_shared(size: int) -> Pixels:
    """Return an array of `size` bytes in shared memory, or in private memory if that fails."""
    try:
        with memory_file() as file:
            file.truncate(size)
            return _mapped(file, size)
    except OSError:  # such as a limit on files or their size, which is no fault of this row
        return np.empty(size, np.uint8)


def gather_shared(pieces: Iterable[memoryview], size: int) -> memoryview:
    """Join the pieces in shared memory, or in private memory if no memory file can be made."""
    try:
        file = memory_file()
    except OSError:
        return gather_private(pieces, size)
    with file:
        file.writelines(pieces)  # not assigned: the kernel then neither clears the pages nor takes a fault for each
        file.flush()
        return _mapped(file, size).data


def _mapped(file: BinaryIO, size: int) -> Pixels:
    try:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # as torch receives a worker's tensor
    except RuntimeError as error:  # torch raises this when a system call fails
        raise OSError(str(error)) from error
    buffer: Pixels = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return buffer


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """Return a tensor like `torch.from_numpy`, but on our shared storage, which torch can send without a copy."""
    owner: object = pixels
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, torch.Tensor) and pixels.flags.c_contiguous and owner.numel() == pixels.size:
        return owner.view(pixels.shape)
    return torch.from_numpy(pixels)

"""Stops a run whose video does not reach the model. Training and evaluation each check their first batch with video.

The check watches whether anything computes with the video's tensors, so it needs no knowledge of the model.
"""

import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch.nn import Module
from transformers import PreTrainedModel, Trainer

from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch
from trainfeed.loader.framework import Framework
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.reading.uint8 import LightPixels
from trainfeed.runtime.patching import Original, Patches, Wrapper
from trainfeed.runtime.session import Session
from trainfeed.trainer.evaluation import Guard
from trainfeed.trainer.step.micro_batches import MicroBatchRunner

# These only describe, copy, move or rearrange a tensor. Their results are watched too.
_NO_USE = re.compile(
    "__get__|__len__|size|dim|numel|is_floating_point|is_contiguous|to|type|float|half|bfloat16|cpu|cuda|pin_memory|"
    "clone|detach|contiguous|view|reshape|flatten|__getitem__|split|cat|concat"
)


class WatchedPixels(torch.Tensor):
    """Detects the use of a tensor. It has this class until any watched tensor is used, and its data is not copied."""

    was_used: ClassVar[bool] = False
    _watched: ClassVar[list["weakref.ref[torch.Tensor]"]] = []

    @classmethod
    @contextmanager
    def watching(cls, model: Module) -> Iterator[None]:
        """Watch one batch. torch.compile cannot trace this class, so a tensor that may go there counts as used."""

        def before_forward(_: object, args: object, kwargs: object) -> None:
            if any(type(value) is cls for _, value in entries([args, kwargs])):
                cls._end()

        cls.was_used, compiler = False, torch._dynamo.callback_handler
        with Patches() as patches:
            patches.on_undo(cls._end)
            LightPixels.on_floats = cls.watch
            patches.on_undo(partial(setattr, LightPixels, "on_floats", None))
            if isinstance(model, torch._dynamo.OptimizedModule):
                patches.on_undo(model.register_forward_pre_hook(before_forward, with_kwargs=True).remove)
            else:
                patches.replace(compiler, "start_callbacks", [*compiler.start_callbacks, cls._end])
            yield

    @classmethod
    def watch(cls, tensor: torch.Tensor) -> None:
        """Start watching a tensor."""
        if type(tensor) is torch.Tensor and not cls.was_used:
            tensor.__class__ = cls
            cls._watched.append(weakref.ref(tensor))
        elif isinstance(tensor, LightPixels) and tensor.is_video:
            return  # its floats are watched once they are made
        elif type(tensor) is not cls:  # another subclass cannot be followed, and must not cause a false alarm
            cls._end()

    @classmethod
    def _end(cls, *_: object) -> None:
        cls.was_used = True
        while cls._watched:
            if (tensor := cls._watched.pop()()) is not None:
                tensor.__class__ = torch.Tensor

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_logged = name == "numpy" and args[0].is_floating_point()  # nothing else needs finished pixels in NumPy
        if not _NO_USE.fullmatch(name) and not is_logged:
            cls._end()
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        for part in result if type(result) is tuple else (result,):
            if torch.is_tensor(part):
                cls.watch(part)
        return result


def entries(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what a nested batch holds, apart from plain numbers, each with the key that it is under."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from entries(part, str(key))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from entries(part, name)
    elif value is not None and not isinstance(value, int | float):
        yield name, value


_NOT_PIXELS = re.compile("mask|position|rope|grid|second|time|label|loss_scale|logps|audio|input_features")
_DROPPED = "the batch that the template and the collator made of it holds no video"
_UNUSED = "the model never computed with the batch's {}"


class _Check:
    """Follows the video of one batch through its forward pass."""

    def __init__(self, model: Module, metadata: BatchMetadata, adds_blank_image: bool) -> None:
        self.metadata, self._model, self._adds_blank_image = metadata, model, adds_blank_image
        self._names: set[str] = set()  # of the tensors that are watched
        self.must_have_video = bool(metadata.videos)
        self.is_watched = bool(metadata.videos or metadata.reads) and not metadata.zero_loss
        self.is_training = self.has_raw_rows = self.is_finished = False

    def see(self, batch: Batch) -> None:
        """Watch the tensors that hold the video, as far as their names tell."""
        held = [(name, value) for name, value in entries(batch) if not _NOT_PIXELS.search(name)]
        tensors = [(name, value) for name, value in held if torch.is_tensor(value) and value.dim() > 1]
        pixels = [(name, value) for name, value in tensors if value.is_floating_point() or value.dtype == torch.uint8]
        videos = [(name, value) for name, value in pixels if "video" in name]
        videos = [(name, value) for name, value in videos if "pixel" in name or self.metadata.images]
        if not videos and not self._holds_only_images(batch):  # some families give frames as images
            videos = [(name, value) for name, value in pixels if self.must_have_video or "pixel" in name]
            videos += [(name, value) for name, value in tensors if "video" in name and value.shape[-1] > 3]  # tokens
        for name, tensor in videos:
            self._names.add(name)
            WatchedPixels.watch(tensor)
        others = [name for name, value in held if not isinstance(value, torch.Tensor | str | bytes)]
        if any(re.search("video|pixel|image|frame", name) for name in others):
            self.must_have_video = False  # it may be in arrays, for example, which cannot be watched

    def _holds_only_images(self, batch: Batch) -> bool:
        """Return whether a model with an input for video gets no more pictures than the rows' images explain."""
        pictures = batch.get("image_grid_thw", batch.get("pixel_values")) if isinstance(batch, Mapping) else None
        if pictures is None or len(pictures) > max(self.metadata.images, self._adds_blank_image):
            return False
        parts = (part for part in self._model.modules() if isinstance(part, PreTrainedModel))
        return any("pixel_values_videos" in inspect.signature(type(part).forward).parameters for part in parts)

    def verdict(self) -> str | bool:
        """Return what went wrong, or True if the video was used, or False if this batch does not tell."""
        if self._names and WatchedPixels.was_used:
            return True
        if self._names:
            return _UNUSED.format(", ".join(sorted(self._names)))
        return self.must_have_video and _DROPPED


class VideoGuard:
    """Checks one trainer's batches, until it has seen a video reach the model."""

    def __init__(self, trainer: Trainer, session: Callable[[], Session], framework: Framework, on_all_ranks: Guard):
        """`session` returns the open session, with its ranks joined."""
        self._trainer, self._session, self._framework, self._on_all_ranks = trainer, session, framework, on_all_ranks
        self._passed: set[str] = set()  # "training" and "evaluation", once their video has been seen to arrive
        self._check: _Check | None = None  # of the batch that is running
        self._verdicts: list[tuple[str | bool, str]] = []  # that the other ranks have yet to learn, with their rows

    def train_batch(
        self, runner: MicroBatchRunner, original: Original, /, model: Module, inputs: Batch, *args: Any, **kwargs: Any
    ) -> object:
        """Run a training batch, and check it if its step has video. That is the same on all ranks."""
        totals, metadata = runner.step_batches.totals, runner.metadata
        if "training" in self._passed or not (metadata and (totals.videos or totals.reads)):
            return original(model, inputs, *args, **kwargs)
        with self._checking(model, metadata, inputs, is_training=True):
            return original(model, inputs, *args, **kwargs)

    def prediction_check(self, loader: object) -> Wrapper:
        """Return the wrapper that checks the batches of one evaluation."""
        numbers = itertools.count(1)

        def predict(original: Original, /, model: Module, inputs: Batch, *args: object, **kwargs: object) -> object:
            if "evaluation" in self._passed:
                return original(model, inputs, *args, **kwargs)
            metadata = getattr(loader, "latest_metadata", None) or BatchMetadata.of_foreign(inputs)
            may_have_video = (metadata.videos or metadata.reads) and not self._verdicts
            with self._checking(model, metadata, inputs) if may_have_video else nullcontext():
                output = original(model, inputs, *args, **kwargs)
            # No rank knows whether the others have video, so they compare only after batches 1, 2, 4, 8 and so on.
            if next(numbers).bit_count() == 1 or self._session().world.size == 1:
                self._agree("evaluation")
            return output

        return predict

    def evaluate(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Run the trainer's evaluation loop, and then share the verdicts that are left."""
        output = original(*args, **kwargs)
        if "evaluation" not in self._passed:
            self._agree("evaluation")
        return output

    def compute_loss(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        """Compute the loss. In training, the verdict comes here, before the backward pass."""
        check = self._check
        if check and check.is_watched and check.has_raw_rows:  # GRPO and GKD make their tensors inside the step
            check.see(kwargs["inputs"] if "inputs" in kwargs else args[1])
        loss = original(*args, **kwargs)
        if check and check.is_training and self._framework.knows_collator:
            self._finish(check)  # a rank that skipped the tower would hang the backward pass
        return loss

    @contextmanager
    def _checking(
        self, model: Module, metadata: BatchMetadata, batch: Batch, is_training: bool = False
    ) -> Iterator[None]:
        template = getattr(self._framework, "template", None)
        check = _Check(self._trainer.model, metadata, adds_blank_image=self._framework.knows_collator)
        check.must_have_video &= self._expects_pixels(batch)
        check.is_training, check.has_raw_rows = is_training, isinstance(batch, list)

        def collate(original: Original, /, *args: object, **kwargs: object) -> object:
            check.see(collated := original(*args, **kwargs))
            return collated

        with WatchedPixels.watching(model), Patches() as patches:
            if check.is_watched:
                check.see(batch)
                if template and not is_training:  # ms-swift collates again in order to generate
                    patches.wrap(type(template), "data_collator", collate)
            self._check = check
            try:
                yield
            finally:
                self._check = None
            self._finish(check)

    def _finish(self, check: _Check) -> None:
        if check.is_finished:
            return
        check.is_finished, catalog = True, self._framework.provenance.catalog
        if check.is_watched and (verdict := check.verdict()):
            rows = [catalog.name(row) for row in check.metadata.rows[:3] if row is not None]
            self._verdicts.append((verdict, f"The batch with {', '.join(rows)}" if rows else "A batch"))
        if check.is_training:
            self._agree("training")

    def _expects_pixels(self, batch: Batch) -> bool:
        """Return whether it is an error if a batch whose rows have video gives the model no pixels."""
        trainer, is_known = self._trainer, self._framework.knows_collator
        if isinstance(batch, list):  # rows, of which GRPO trains only some in each micro-batch, or draws others
            has_videos = all(isinstance(row, Mapping) and row.get("videos") for row in batch)
            return is_known and has_videos and not getattr(trainer, "dynamic_sample", False)
        if is_known:
            return True
        # A script may have a column of videos that it does not mean to use, or a model that reads the files itself.
        has_files = any("video" in name and not torch.is_tensor(value) for name, value in entries(batch))
        return hasattr(getattr(trainer.model, "config", None), "vision_config") and not has_files

    def _agree(self, stage: str) -> None:
        """Raise on all ranks if any rank has seen a video get lost. This is a collective."""
        verdicts, self._verdicts = self._session().world.all_gather_list(self._verdicts), []
        with self._on_all_ranks():
            for verdict, batch in verdicts:
                if verdict is not True:
                    raise DataError(
                        f"The video does not reach the model's vision tower in {stage}. {batch} has video, but "
                        f"{verdict}. Check that the model, its template and this stage support video. To go on "
                        "without video, remove it from the rows."
                    )
        if verdicts:
            self._passed.add(stage)

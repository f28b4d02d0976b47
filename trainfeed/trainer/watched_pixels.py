"""Finds out whether anything computes with a tensor. That needs no knowledge of the model."""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from trainfeed.runtime.patching import Patches

# These only describe, copy, move or rearrange a tensor. Their results are watched too.
_NO_USE = re.compile(
    "__get__|__len__|size|dim|numel|is_floating_point|is_contiguous|to|type|float|half|bfloat16|cpu|cuda|pin_memory|"
    "clone|detach|contiguous|view|reshape|flatten|__getitem__|split|cat|concat"
)


class WatchedPixels(torch.Tensor):
    """A plain tensor has this class until the first use of any watched tensor. Its data stays where it is."""

    was_used: ClassVar[bool] = False
    _watched: ClassVar[list["weakref.ref[torch.Tensor]"]] = []

    @classmethod
    @contextmanager
    def watching(cls, model: torch.nn.Module) -> Iterator[None]:
        """Around one batch. torch.compile cannot trace this class, so a tensor that may go there counts as used."""

        def before_forward(_: object, args: object, kwargs: object) -> None:
            if any(type(value) is cls for _, value in entries([args, kwargs])):
                cls._end()

        cls.was_used, compiler = False, torch._dynamo.callback_handler
        with Patches() as patches:
            patches.on_undo(cls._end)
            if isinstance(model, torch._dynamo.OptimizedModule):
                patches.on_undo(model.register_forward_pre_hook(before_forward, with_kwargs=True).remove)
            else:
                patches.replace(compiler, "start_callbacks", [*compiler.start_callbacks, cls._end])
            yield

    @classmethod
    def watch(cls, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and not cls.was_used:
            tensor.__class__ = cls
            cls._watched.append(weakref.ref(tensor))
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

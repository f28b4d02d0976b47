"""Mends the training loop of transformers 4.x from outside."""

import inspect
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version

from trainfeed import patching
from trainfeed.errors import HookError
from trainfeed.schedule.feed import Feed
from trainfeed.schedule.layout import ceil_div

OLDEST = "4.51.0"


def _is_before(version: str) -> bool:
    return Version(transformers.__version__).release < Version(version).release


def mend(trainer: Any) -> None:
    if _is_before(OLDEST):
        raise HookError(
            f"transformers {transformers.__version__} miscounts epochs in ways that trainfeed cannot mend. "
            "Run: pip install 'transformers>=4.51.3'"
        )
    if _is_before("4.52.0"):
        patching.wrap_instance(trainer, "set_initial_training_values", _count_the_short_step)


class _RoundedUp:
    def __init__(self, feed: Feed, length: int) -> None:
        self.dataset = feed.dataset
        self._length = length

    def __len__(self) -> int:
        return self._length


def _count_the_short_step(original: Callable[..., Any], args: Any, loader: Any, *rest: Any) -> Any:
    """The loop runs each epoch's short last step, but the total leaves it out, so the run ends early."""
    if isinstance(loader, Feed) and loader.batches:
        window = args.gradient_accumulation_steps
        loader = _RoundedUp(loader, ceil_div(loader.batches, window) * window)
    return original(args, loader, *rest)


def restarts_its_count() -> bool:
    """Whether a resumed epoch counts its batches from 0, yet waits for the whole epoch's length to take its last step.

    Such a loop must be told the length of what is left.
    """
    return "steps_skipped" in inspect.unwrap(transformers.Trainer._inner_training_loop).__code__.co_varnames


def skip_first_batches(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """A feed skips by itself. The loader that 4.x builds here would replay the first epoch's shuffle."""
    return loader if isinstance(loader, Feed) else original(loader, *args, **kwargs)

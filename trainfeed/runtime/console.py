"""Prints trainfeed's messages, and formats numbers for them."""

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from trainfeed.runtime.distributed import World
from trainfeed.runtime.redaction import redact_text

P = ParamSpec("P")
S = TypeVar("S")
_BLOCK_WIDTH = 68
_ERASE = "\r\x1b[J"  # from the start of the line to the end of the screen


def plain(text: str) -> str:
    """Remove secrets, and escape control characters so that users' text cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in redact_text(text))


def say(*lines: str, every_rank: bool = False) -> None:
    """Print lines to stderr with trainfeed's prefix. Only rank 0 prints, unless `every_rank` is set."""
    if lines and (every_rank or World.of_launcher().is_rank0):
        with contextlib.suppress(OSError, UnicodeError):
            text = "".join(f"[trainfeed] {plain(line)}\n" for line in lines)
            print(_fresh_line() + text, end="", file=sys.stderr, flush=True)


def block(title: str, lines: list[str]) -> None:
    """Print lines between two horizontal rules, so that they stand out from the framework's own output."""
    say(f"== {title} ".ljust(_BLOCK_WIDTH, "="), *lines, "=" * _BLOCK_WIDTH)


def _fresh_line() -> str:
    """Return the text that moves the cursor off a progress bar. The bar is drawn again at its next update.

    tqdm's own `write` does not work: it sees only this process's bars, and takes a lock that a stalled run may hold.
    """
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # A worker cannot see its parent's bars, and other ranks cannot see those of rank 0.
    may_miss_bars = multiprocessing.parent_process() is not None or not World.of_launcher().is_rank0
    if not may_miss_bars and not getattr(bars, "_instances", None):
        return ""
    return _ERASE if sys.stderr.isatty() else "\n"


def never_fatal(method: Callable[Concatenate[S, P], None]) -> Callable[Concatenate[S, P], None]:
    """Decorate a monitoring method so that its errors never end a run. Each object reports the method's first error.

    Never use it around a collective: the ranks would get out of sync.
    """

    @functools.wraps(method)
    def guarded(self: S, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            reported = vars(self).setdefault("_reported_failures", set())
            if method not in reported:
                reported.add(method)
                say(f"Monitoring failed in {method.__qualname__}, and training goes on: {error!r}", every_rank=True)

    return guarded


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 row" or "1,200 rows"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('tch') else 's'}"


def seconds(value: float) -> str:
    """Return a duration as text, in ms, s, min or h."""
    if value >= 5400:
        return f"{value / 3600:.1f} h"
    if value >= 120:
        return f"{value / 60:.0f} min"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"

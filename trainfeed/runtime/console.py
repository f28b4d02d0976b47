"""What trainfeed prints."""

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
    if lines and (every_rank or World.of_launcher().is_rank0):
        with contextlib.suppress(OSError, UnicodeError):
            text = "".join(f"[trainfeed] {plain(line)}\n" for line in lines)
            print(_fresh_line() + text, end="", file=sys.stderr, flush=True)


def block(title: str, lines: list[str]) -> None:
    """Between two rules, so that it stands out from the framework's own output."""
    say(f"== {title} ".ljust(_BLOCK_WIDTH, "="), *lines, "=" * _BLOCK_WIDTH)


def _fresh_line() -> str:
    """What leaves the line of a progress bar, which comes back at its next update.

    tqdm's own `write` would not do: it reaches only this process's bars, and takes a lock that a stalled run may hold.
    """
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # A worker cannot see its parent's bars, nor another rank those of the first.
    is_blind = multiprocessing.parent_process() is not None or not World.of_launcher().is_rank0
    if not is_blind and not getattr(bars, "_instances", None):
        return ""
    return _ERASE if sys.stderr.isatty() else "\n"


def never_fatal(method: Callable[Concatenate[S, P], None]) -> Callable[Concatenate[S, P], None]:
    """For monitoring, which must not end a run. Each object tells of each method's first failure.

    Never use it around a collective: the ranks would fall out of step.
    """

    @functools.wraps(method)
    def guarded(self: S, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            told = vars(self).setdefault("_told_failures", set())
            if method not in told:
                told.add(method)
                say(f"Monitoring failed in {method.__qualname__}, and training goes on: {error!r}", every_rank=True)

    return guarded


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('tch') else 's'}"


def seconds(value: float) -> str:
    if value >= 5400:
        return f"{value / 3600:.1f} h"
    if value >= 120:
        return f"{value / 60:.0f} min"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"

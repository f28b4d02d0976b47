"""What trainfeed prints."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")
_said: set[str] = set()


def plain(text: str) -> str:
    """Escape control characters, so that a file name or a prompt cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(*lines: str, every_rank: bool = False) -> None:
    if lines and (every_rank or int(os.environ.get("RANK") or 0) <= 0):
        with contextlib.suppress(OSError, UnicodeError):
            print("".join(f"[trainfeed] {plain(line)}\n" for line in lines), end="", file=sys.stderr, flush=True)


def say_once(line: str, every_rank: bool = False) -> None:
    if line not in _said:
        _said.add(line)
        say(line, every_rank=every_rank)


def never_fatal(function: Callable[P, None]) -> Callable[P, None]:
    """For monitoring, which must not end a run. Never use it around a collective: ranks would fall out of step."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            if function.__qualname__ not in _said:
                _said.add(function.__qualname__)
                say(f"Monitoring failed in {function.__qualname__}, and training goes on: {error!r}", every_rank=True)

    return guarded


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("tch") else "s")


def seconds(value: float) -> str:
    if value >= 5400:
        return f"{value / 3600:.1f} h"
    if value >= 120:
        return f"{value / 60:.0f} min"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.0f} ms"

"""Parses the `#t=START,END` and `#fps=RATE` that may end a video's name. Times follow W3C Media Fragments."""

import re
from dataclasses import dataclass
from fractions import Fraction
from urllib.parse import unquote

_NUMBER = r"(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})(?:e-\d\d?)?"  # the exponent is how Python prints a tiny float
_CLOCK = re.compile(r"(?:(\d{1,5}):)?([0-5]?\d):([0-5]\d(?:\.\d{0,20})?)")
_RATE = re.compile(rf"({_NUMBER})(?:/([1-9]\d{{0,8}}))?")
_SLOWEST, _FASTEST = Fraction(1, 100_000), 100_000
_MEANT_AS_OURS = re.compile(r"(?:.*&)?\s*(?:t|fps)\s*=.*|t?:?[\d.:]+[,-][\d.:]*", re.IGNORECASE)
_ANY_KEY = re.compile(r"[a-z_]+=[^/]*", re.IGNORECASE)


@dataclass(frozen=True)
class Span:
    """Gives a range of seconds from a video's first frame. It includes `start` and excludes `end`."""

    start: Fraction
    end: Fraction | None  # None: to the video's end


@dataclass(frozen=True)
class Fragment:
    """Holds a parsed fragment. A field is None if the name does not give it."""

    span: Span | None = None
    fps: Fraction | None = None


def split(name: str) -> tuple[str, str]:
    """Return the name without its fragment, and the fragment without its `#` (empty if there is none).

    Text that looks like a malformed fragment counts too, so that `parse` can say what is wrong with it.
    """
    base, found, text = name.rpartition("#")
    # A web address may carry fragments that are meant for something else.
    if found and (_MEANT_AS_OURS.fullmatch(text) or (_ANY_KEY.fullmatch(text) and not is_web(name))):
        return base, text
    return name, ""


def is_web(name: str) -> bool:
    """Return whether this is an HTTP or data URL, in which a `#` is never part of a file's name."""
    return name[:64].lstrip().lower().startswith(("http://", "https://", "data:"))


def parse(text: str) -> Fragment:
    """Parse a fragment. Raise ValueError, which says what is wrong and how to write it, if it is malformed."""
    values: dict[str, str] = {}
    try:
        for pair in text.split("&") if text else ():
            key, _, value = (unquote(part).strip() for part in pair.partition("="))
            if key not in ("t", "fps"):
                raise ValueError(f"{key!r} is neither t nor fps")
            if key in values:
                raise ValueError(f"it gives {key} twice")
            values[key] = value
        span = _span(values["t"]) if "t" in values else None
        return Fragment(span, _rate(values["fps"]) if "fps" in values else None)
    except ValueError as error:
        raise ValueError(
            f"its fragment {'#' + text!r} is malformed: {error} "
            "(write it as #t=2,6.5 or #t=1:02:03, or #t=,6 or, for a folder of frames, #fps=3 or #fps=3&t=2,6)"
        ) from None


def _span(value: str) -> Span:
    start, _, end = (part.strip() for part in value.removeprefix("npt:").partition(","))
    if not start and not end:
        raise ValueError("it gives neither a start nor an end")
    span = Span(_seconds(start or "0"), _seconds(end) if end else None)
    if span.end is not None and span.end <= span.start:
        raise ValueError("its end is not after its start")
    return span


def _seconds(text: str) -> Fraction:
    if re.fullmatch(_NUMBER, text):
        return Fraction(text)
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Fraction(clock[3])
    raise ValueError(f"{text!r} is not a time of 0 or more, in seconds, mm:ss or hh:mm:ss")


def _rate(text: str) -> Fraction:
    found = _RATE.fullmatch(text)
    rate = Fraction(found[1]) / int(found[2] or 1) if found else Fraction(0)
    if not _SLOWEST <= rate <= _FASTEST:
        raise ValueError(f"{text!r} is not a rate from {float(_SLOWEST):.5f} to {_FASTEST:,} frames a second")
    return rate

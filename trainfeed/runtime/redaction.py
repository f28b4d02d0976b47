"""Removes passwords, tokens and signatures from what trainfeed writes and prints."""

import re
from typing import Any

# The patterns stop at quotes and backslashes, so that a line of JSON stays valid.
_URL = re.compile(r"(://|https?:/(?!/))(\S+)")  # pathlib and abspath turn the two slashes into one
# A password may hold / ? or #. Digits before one of those are a port.
_USER = re.compile(r"(?:^|(?<=://))(?:[^/?#]*@|[^/?#:@\[]*:(?!\d*/|\d+[?#])[^@]*@)")
_QUERY = re.compile(r"\?[\w.~%-]+=[^'\"#\\]*")
_SECRET_NAME = (
    r"token|sig|[\w-]{0,40}(?:password|secret|signature|credential|(?:api|access|auth)[_-]?key"
    r"|(?:hub|hf|api|access|auth|security|session)[_-]token)"
)
# name=value, "name": "value" or a bearer token. Never after a slash: a folder may be called `token=1`.
_NAMED_SECRET = re.compile(
    rf"([\s?&'\"(,](?:(?:{_SECRET_NAME})(?:=(?:\\?['\"])?|\\?['\"]: ?\\?['\"])|Bearer (?=\S{{16}})))[^\s&'\"#\\]+",
    re.IGNORECASE,
)


def redact_text(text: str) -> str:
    """Return `text` without the user and query of any URL, and without values that are named as secrets.

    `...` stands for what is left out. Text that has been redacted once does not change again.
    """
    if ":" not in text and "=" not in text:
        return text
    text = _URL.sub(lambda url: url[1] + _QUERY.sub("?...", _USER.sub("", url[2])), text)
    return _NAMED_SECRET.sub(r"\1...", f" {text}")[1:]


def redact(value: Any) -> Any:
    """Return a copy of a JSON value in which every string is redacted."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, dict):
        return {redact(name): redact(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [redact(each) for each in value]
    return value

"""Splits a video's name into the file and the fragment after it."""

import errno
import os
from collections.abc import Callable, Mapping

from trainfeed.video.sources import fragments, places
from trainfeed.video.sources.read_errors import fault_of
from trainfeed.video.sources.source import Source, SourceLike
from trainfeed.video.sources.stored import Stored

Locate = Callable[[str], SourceLike]  # from the text in a row to what it names
_MAX_NAME = 4096  # anything longer is base64


def point_at_file(source: Source, given: object, locate: Locate | None = None) -> str:
    """Point `source` at the file or folder that `given` names, and return the fragment's text, which may be empty.

    If a file exists under the whole name, including the `#`, that file is used, except on the Hub.
    """
    if isinstance(given, Mapping):  # a video record of `datasets`
        if given.get("bytes"):
            return fragments.split(given.get("path") or "")[1]
        given = given.get("path")
    if not isinstance(given, str | os.PathLike):
        return ""
    name = os.fspath(given)
    if locate is not None and places.is_elsewhere(name):
        locate = str.strip  # it is neither under a media folder nor in an archive
    base, fragment = fragments.split(name)
    if fragment and name.startswith("hf://") and _is_there(source, base, locate):
        return fragment  # asking for the whole name first would double the requests, and the Hub limits those
    if fragment and not fragments.is_web(name) and len(name) <= _MAX_NAME and _is_there(source, name, locate):
        return ""
    if not base.strip():  # joined to a root, it would name the root
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if fragment or locate is not None:
        source.point_at(locate(base) if locate else base)
    return fragment


def _is_there(source: Source, name: str, locate: Locate | None) -> bool:
    try:
        source.point_at(locate(name) if locate else name)
        if isinstance(source.data, Stored):
            return source.data.is_folder() or source.data.identity() is not None
    except OSError as error:
        if fault_of(error) == "passing":
            raise
        return False  # also if access is denied, which is how some stores answer for a name that they lack
    return isinstance(source.data, str) and not source.is_url and os.path.exists(source.data)

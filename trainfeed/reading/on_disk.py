"""Checks whether a row's video exists, and its size. It may be a file, folder or URL, with or without a fragment."""

import os
import time

from trainfeed.video.formats.frame_folder import is_picture
from trainfeed.video.sources import fragments, places
from trainfeed.video.sources.object_stores import remote_at

_REQUEST_TIMEOUT_S = 30


def is_under(root: str, name: str) -> bool:
    """Return whether `name`, relative to `root`, is a file or a folder, with or without its fragment."""
    base, _ = fragments.split(name)
    if places.is_elsewhere(name) or not base.strip():  # joined to the root, an empty name would be the root
        return False
    if places.is_elsewhere(root):  # only reading it will tell
        return not any(map(os.path.exists, {name, base}))
    return any(os.path.exists(os.path.join(root, each)) for each in {name, base})


def sizes(path: str) -> list[int]:
    """Return a file's size, or a folder's number of images and the size of one. Raise OSError if there is neither."""
    base, fragment = fragments.split(path)
    if remote := remote_at(base, time.monotonic() + _REQUEST_TIMEOUT_S):
        if "?" in base:  # its query is hidden, so it cannot be requested
            return []
        if remote.is_folder():
            return [len(remote.files())]
        identity = remote.identity()
        return [remote.version.size] if identity is None else list(identity[1:])
    if fragment and not os.path.exists(path):
        path = base
    if not os.path.isdir(path):
        return [os.stat(path).st_size]
    pictures = [name for name in os.listdir(path) if is_picture(name)]
    return [len(pictures), os.stat(os.path.join(path, min(pictures))).st_size] if pictures else [0]

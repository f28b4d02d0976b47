"""What the disk holds under a row's name for a video, which may be a folder and may end in a fragment."""

import os

from trainfeed.video import fragments
from trainfeed.video.frame_folder import is_picture


def is_under(root: str, name: str) -> bool:
    """Whether `name`, taken from `root`, is a file or a folder, with or without its fragment."""
    base, _ = fragments.split(name)
    return bool(base.strip()) and any(os.path.exists(os.path.join(root, each)) for each in {name, base})


def sizes(path: str) -> list[int]:
    """A file's bytes, or how many pictures a folder has and the bytes of one. Raises OSError if there is neither."""
    base, fragment = fragments.split(path)
    if fragment and not os.path.exists(path):
        path = base
    if not os.path.isdir(path):
        return [os.stat(path).st_size]
    pictures = [name for name in os.listdir(path) if is_picture(name)]
    return [len(pictures), os.stat(os.path.join(path, min(pictures))).st_size] if pictures else [0]

"""Tells whether a file that was found bad is still the same file."""

import json
import os

from trainfeed.errors import VideoError
from trainfeed.video.source import Identity


class BadFileError(VideoError):
    """The file itself is at fault, so it will fail again for as long as it matches `stamp`."""

    stamp: str

    @classmethod
    def of(cls, error: VideoError, identity: Identity) -> "BadFileError":
        """`identity` must be from before the read: a download may have ended since."""
        stamped = cls(str(error), error.source)
        stamped.stamp = json.dumps(identity)
        return stamped


def is_unchanged(stamp: str) -> bool:
    path, *then = json.loads(stamp)
    try:
        status = os.stat(path)
    except OSError:
        return False
    return bool(then == [status.st_size, status.st_mtime_ns, status.st_ctime_ns])

"""Keeps a server's clients to the sources that stock takes.

trainfeed's reader knows more kinds of name than the frameworks do, and their checks were not written for those.
"""

import os

from trainfeed.errors import VideoError
from trainfeed.reading.reader import display_name
from trainfeed.video.sources import fragments, places

_OUR_MARKS = "trainfeed-"  # references to bytes, fitted shapes and lists of frames


def stock_source(name: str) -> str:
    """Return the file, web address or base64 text that a client's name stands for, without its fragment.

    The framework's own checks must then pass on the result, since that is what will be opened.

    Raises:
        VideoError: Only trainfeed could read it: an object store, a reference to bytes, or a folder of frames.
    """
    is_file = os.path.isfile(name)
    source = name if is_file else fragments.split(name)[0]
    text = source.strip().removeprefix("file://")
    is_other_scheme = places.scheme_of(text[:64]) not in (None, "http", "https")
    if text.startswith(_OUR_MARKS) or is_other_scheme or os.path.isdir(os.path.expanduser(text)):
        raise VideoError.unreadable(display_name(name), "a server takes only a file, a web address or the video itself")
    return source

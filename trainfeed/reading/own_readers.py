"""Detects that a template reads video without our reader, by watching it encode a row or a batch."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from trainfeed.errors import TrainfeedError, VideoError
from trainfeed.reading.reader import display_name
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console
from trainfeed.settings import VIDEO_SETTINGS
from trainfeed.video.sources import fragments

_BECAUSE = "this model's template does not read video through trainfeed"


@contextmanager
def noticing(session: ReadingSession, videos: Iterable[object]) -> Iterator[None]:
    """Watch the code that reads `videos`. Raise for a segment if another reader would read the whole video instead."""
    reader, names = session.reader, [video for video in videos if isinstance(video, str)]
    segment = next((name for name in names if fragments.split(name)[1] and not os.path.exists(name)), None)
    before = reader and reader.opened_segments

    def refuse_an_unread_segment() -> None:
        if segment and before == (reader and reader.opened_segments):
            name, because = display_name(segment), _BECAUSE if reader else "video_backend is stock"
            cause = f"only trainfeed's reader knows the part after '#', and {because} (cut the video first)"
            raise VideoError.unreadable(name, cause)

    try:
        yield
    except Exception as error:
        if segment and not isinstance(error, TrainfeedError) and fragments.split(segment)[1] in str(error):
            refuse_an_unread_segment()  # that reader took the fragment for a part of the file's name
        raise
    refuse_an_unread_segment()
    if names and reader and not reader.opened:
        is_first_time, session.is_bypassed = not session.is_bypassed, True
        session.settings.refuse(VIDEO_SETTINGS, _BECAUSE)
        if is_first_time:
            console.say(f"The stock video reader stays in use, because {_BECAUSE}.")

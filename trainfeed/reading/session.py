"""Defines the session that installs our reader in the video libraries of both frameworks and of plain scripts."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from trainfeed.errors import TrainfeedError, VideoError
from trainfeed.reading.changed_videos import TokenizedVideos
from trainfeed.reading.hooks import hf_decoders, model_fixes, qwen_utils
from trainfeed.reading.media_files import ArchivedMedia
from trainfeed.reading.reader import READER_VERSION, Locate, Reader, display_name
from trainfeed.reading.retries import KnownFolders, Retries
from trainfeed.reading.uint8 import processors
from trainfeed.runtime import console
from trainfeed.runtime.session import Session
from trainfeed.settings import VIDEO_SETTINGS, Settings
from trainfeed.video import backends
from trainfeed.video.sources import fragments

# Increase when `rows.fit_videos` would fit a row differently, or `rows.columns.video_names` would name it differently.
FIT_VERSION = 1
_OWN_READER = "this model's template does not read video through trainfeed"


class ReadingSession(Session):
    """A session that owns the video reader, its retries and its archives."""

    def __init__(self, settings: Settings, locate: Locate | None = None) -> None:
        """Create the session. `locate` is how the framework finds the video that a row names."""
        super().__init__(settings)
        self.retries = Retries(settings.video_timeout, KnownFolders(self._scratch_folder))
        self.archived = ArchivedMedia(settings.video_archives, settings.video_archive_encoding)
        locate = self.archived.with_fallback(locate)
        # None if the framework's own reader stays in use.
        self.reader = None if settings.video is None else Reader(self, settings.video, self.retries, locate)

    def __reduce__(self) -> tuple[Callable[..., Session], tuple[object, ...]]:
        return _unpickle, (*super().__reduce__(), self.archived.root, self.reader and self.reader.tokenized)

    def announce(self, framework: str) -> None:
        super().announce(framework)
        self.archived.announce()

    def _has_read(self) -> bool:
        return bool(self.reader and self.reader.opened)

    def _scratch_folder(self) -> str | None:
        return self.heartbeat.folder

    def sharing_reads(self, hold_all: bool = False) -> AbstractContextManager[None]:
        return super().sharing_reads() if self.reader is None else self.reader.recent.sharing(hold_all)

    @property
    def tokens_key(self) -> str:
        """The part of a cache key that covers every setting and version that can change a row's tokens."""
        if self.reader is None:
            return "stock"
        fitting = f" with fit_videos-{FIT_VERSION}" if self.settings.fit_videos else ""
        return f"{self.reader.settings.sampling}-{READER_VERSION}{self.archived.key}{fitting}"

    def install(self) -> None:
        reader, patches = self.reader, self.patches
        if reader is None:
            return
        if reader.settings.backend in ("torchcodec", "decord"):
            backends.require(reader.settings.backend)
        self.archived.patch_image_loaders(patches, self.retries)
        for package in ("qwen_vl_utils", "qwen_omni_utils"):
            patches.when_imported(package, functools.partial(qwen_utils.serve, patches, reader))
        patches.when_imported("transformers.video_utils", functools.partial(hf_decoders.install, patches, reader))
        patches.when_imported(
            "transformers.video_processing_utils", functools.partial(hf_decoders.patch_processors, patches)
        )
        model_fixes.install(patches)
        processors.install(patches)

    @contextmanager
    def checking_reader(self, videos: Iterable[object]) -> Iterator[None]:
        """Detect a template that reads `videos` without our reader. Raise for a segment, which it would read whole."""
        reader, names = self.reader, [video for video in videos if isinstance(video, str)]
        segment = next((name for name in names if fragments.split(name)[1] and not os.path.exists(name)), None)
        before = reader and reader.opened_segments

        def refuse_an_unread_segment() -> None:
            if segment and before == (reader and reader.opened_segments):
                name, because = display_name(segment), _OWN_READER if reader else "video_backend is stock"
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
            is_first_time, self.is_bypassed = not self.is_bypassed, True
            self.settings.refuse(VIDEO_SETTINGS, _OWN_READER)
            if is_first_time:
                console.say(f"The stock video reader stays in use, because {_OWN_READER}.")


def _unpickle(
    unpickle: Callable[..., ReadingSession], arguments: tuple[object, ...], root: str, tokenized: TokenizedVideos | None
) -> ReadingSession:
    session = unpickle(*arguments)
    session.archived.root = root
    if session.reader and tokenized:
        session.reader.tokenized = tokenized
    return session

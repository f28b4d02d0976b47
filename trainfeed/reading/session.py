"""Defines the session that installs our reader in the video libraries of both frameworks and of plain scripts.

This is the table of all patches in those libraries. Each is applied when its module is imported, and none if
`video_backend` is "stock". "Qwen utils" are qwen-vl-utils and qwen-omni-utils; the rest is in transformers.

| Patched                                   | Why                                     | Versions                     |
|-------------------------------------------|-----------------------------------------|------------------------------|
| **`qwen_utils.py`**                       |                                         |                              |
| `VIDEO_READER_BACKENDS` of Qwen utils     | Add our reader                          | With `return_video_metadata` |
| `get_video_reader_backend`                | Choose our reader                       | The same                     |
| Their own `transforms.functional.resize`  | Resize each frame as it is decoded      | The same                     |
| Their `logger.filters`                    | Hide a warning repeated for each sample | The same                     |
| `process_audio_info`                      | Cut the audio to a segment              | qwen-omni-utils              |
| **`hf_hooks.py`**                         |                                         |                              |
| `video_utils.VIDEO_DECODERS`              | Use our reader                          | All                          |
| `video_utils.load_video`                  | Leave outages and URLs to our reader    | All                          |
| `BaseVideoProcessor.fetch_videos`         | Take a path without torchcodec          | Those that require it        |
| `get_rope_index` of Qwen2-VL, Qwen2.5-VL  | Wrong time positions                    | Wrong in 4.57 and 5          |
| `get_rope_index` of GLM-4V                | Frames get the positions of images      | With `mm_token_type_ids`     |
| `get_placeholder_mask` of GLM-4V          | Fails on a batch of images and videos   | Those that have it           |
| `get_rope_index` of Qwen Omni (1)         | A video without sound is taken for text | All                          |
| `WhisperFeatureExtractor.__call__` (1)    | Report sound that is cut                | All                          |
| **`uint8.py`**                            |                                         |                              |
| `_preprocess` of Qwen's video processors  | Keep pixels in uint8                    | All                          |
| `Qwen2VLImageProcessor._preprocess`       | Keep pixels in uint8                    | 5 and later                  |
| **`media_files.py`**                      |                                         |                              |
| `fetch_image` of Qwen utils (2)           | Find images and frames in archives      | All                          |
| `image_utils.load_image` (2)              | Find images and frames in archives      | All                          |

(1) Applied by the adapters, and so not in plain scripts.
(2) Only with `video_archives`. `swift_ext` also wraps `fetch_image`, outside this wrapper, to add retries.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from trainfeed.errors import TrainfeedError, VideoError
from trainfeed.reading import hf_hooks, qwen_utils, uint8
from trainfeed.reading.media_files import ArchivedMedia
from trainfeed.reading.reader import READER_VERSION, Locate, Reader, display_name
from trainfeed.reading.recording import TokenizedVideos
from trainfeed.reading.retries import KnownFolders, Retries
from trainfeed.runtime import console
from trainfeed.runtime.session import Session
from trainfeed.settings import VIDEO_SETTINGS, Settings
from trainfeed.video import backends
from trainfeed.video.sources import fragments

# Increase when `rows.fit_videos` would fit a row differently, or `rows.video_names` would name it differently.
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
        qwen_utils.install(patches, reader)
        hf_hooks.install(patches, reader)
        uint8.install(patches)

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
            # An unknown reader may raise any type. If it quotes the fragment, it took that for a part of the file name.
            if segment and not isinstance(error, TrainfeedError) and fragments.split(segment)[1] in str(error):
                refuse_an_unread_segment()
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

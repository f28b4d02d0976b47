"""The session that puts our reader behind the libraries which both frameworks, and plain scripts, read video with."""

import functools

from trainfeed.reading import hf_decoders, patchify, qwen_utils
from trainfeed.reading.known_folders import KnownFolders
from trainfeed.reading.reader import READER_VERSION, Locate, Reader
from trainfeed.reading.retries import Retries
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings
from trainfeed.video import backends


class ReadingSession(Session):
    def __init__(self, settings: Settings, locate: Locate | None = None) -> None:
        """`locate` is how the framework finds the video that a row names."""
        super().__init__(settings)
        self.retries = Retries(settings.video_timeout, KnownFolders(self._scratch_folder))
        # None where the framework's own reader is to be left alone.
        self.reader = None if settings.video is None else Reader(self, settings.video, self.retries, locate)

    def _scratch_folder(self) -> str | None:
        return self.heartbeat.folder

    @property
    def tokens_key(self) -> str:
        """Whatever in the settings or the code can change a row's tokens."""
        return "stock" if self.reader is None else f"{self.reader.settings.sampling}-{READER_VERSION}"

    def install(self) -> None:
        reader, patches = self.reader, self.patches
        if reader is None:
            return
        if reader.settings.backend in ("torchcodec", "decord"):
            backends.require(reader.settings.backend)
        for package in ("qwen_vl_utils", "qwen_omni_utils"):
            patches.when_imported(package, functools.partial(qwen_utils.serve, patches, reader))
        patches.when_imported("transformers.video_utils", functools.partial(hf_decoders.serve, patches, reader))
        patchify.install(patches)

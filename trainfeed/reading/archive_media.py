"""Finds a row's videos, images and audio in the archives of `video_archives`."""

import functools
import io
import os
from types import ModuleType
from typing import TypeVar

from PIL import Image

from trainfeed.reading import other_media
from trainfeed.reading.retries import Retries
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources.archives.lookup import Archives
from trainfeed.video.sources.archives.members import Missing
from trainfeed.video.sources.names import Locate
from trainfeed.video.sources.source import SourceLike
from trainfeed.video.sources.stored import Stored

T = TypeVar("T")

MAX_WHOLE_BYTES = 1 << 30  # the limit for an image or an audio file, which is read into memory


class ArchivedMedia:
    """Looks for media in one session's archives. With no archives, every method leaves its input unchanged."""

    def __init__(self, patterns: tuple[str, ...] | None, encoding: str) -> None:
        self.root = ""  # the framework's folder for relative paths
        self._archives = Archives(patterns, encoding) if patterns else None
        self.has_zips = self._archives is not None and self._archives.has_zips

    @property
    def key(self) -> str:
        """The part of a cache key that changes with the contents of the archives."""
        return "" if self._archives is None else f" with archives {self._archives.digest}"

    def announce(self) -> None:
        """Print the number of archives, and any problems with them."""
        if self._archives is not None:
            flaws = [f"  The archive {flaw}." for flaw in self._archives.flaws]
            console.say(f"  video_archives: {console.count(len(self._archives.paths), 'archive')}", *flaws)

    def with_fallback(self, locate: Locate | None) -> Locate | None:
        """Return a `Locate` that tries `locate` first, and then the archives if the result is not on disk."""
        return locate if self._archives is None else functools.partial(self._locate, locate)

    def _locate(self, locate: Locate | None, text: str) -> SourceLike:
        located = locate(text) if locate else text
        if not isinstance(located, str) or os.path.exists(located):
            return located
        return self._find(text) or located

    def _find(self, media: object) -> Stored | None:
        path = other_media.path_of(media)
        return None if self._archives is None or path is None else self._archives.find(path, self.root)

    def file_or_itself(self, media: T) -> T | io.BytesIO:
        """Return the bytes of an image or audio file that is in an archive, or else `media`. May raise OSError."""
        found = self._find(media)
        if found is None or (isinstance(found, Missing) and "." not in found.name[-8:]):  # it may be base64
            return media
        with found.open() as file:
            size = file.seek(0, io.SEEK_END)
            if size > MAX_WHOLE_BYTES:
                raise OSError(f"it has {size:,} bytes, over the limit of {MAX_WHOLE_BYTES >> 30} GiB in an archive")
            found.verify()
            file.seek(0)
            return io.BytesIO(file.read(size))

    def image_or_itself(self, media: T) -> T | Image.Image:
        """Return the decoded image if it is in an archive, or else `media`."""
        file = self.file_or_itself(media)
        if not isinstance(file, io.BytesIO) or file is media:
            return media
        image = Image.open(file)
        image.load()
        return image

    def patch_image_loaders(self, patches: Patches, retries: Retries) -> None:
        """Make qwen-vl-utils and transformers, which plain scripts use, find images and frames in the archives."""
        if self._archives is None:
            return

        def found(image: object) -> object:
            return other_media.read(retries, "image", image, functools.partial(self.image_or_itself, image))

        def fetch(original: Original, /, ele: dict[str, object], *args: object, **kwargs: object) -> object:
            image = ele.get("image", ele.get("image_url"))
            return original({**ele, "image": found(image)}, *args, **kwargs)

        def load(original: Original, /, image: object, *args: object, **kwargs: object) -> object:
            return original(found(image), *args, **kwargs)

        def wrap(name: str, wrapper: Original, module: ModuleType) -> None:
            patches.wrap_everywhere(module, name, wrapper)

        for module in ("qwen_vl_utils.vision_process", "qwen_omni_utils.v2_5.vision_process"):
            patches.when_imported(module, functools.partial(wrap, "fetch_image", fetch))
        patches.when_imported("transformers.image_utils", functools.partial(wrap, "load_image", load))

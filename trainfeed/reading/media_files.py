"""Finds a row's media on disk or in the archives of `video_archives`, and reads images, frames and audio.

The framework still decodes those itself. `read` adds retries, and an error that names the file.
"""

import functools
import io
import os
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from PIL import Image

from trainfeed.errors import Fault, TrainfeedError
from trainfeed.reading.reader import display_name
from trainfeed.reading.retries import Retries
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources import fragments, places
from trainfeed.video.sources.archives.lookup import Archives
from trainfeed.video.sources.archives.members import Member, Missing
from trainfeed.video.sources.read_errors import cause_of, fault_of
from trainfeed.video.sources.source import Locate, SourceLike
from trainfeed.video.sources.stored import Stored

T = TypeVar("T")
Kind = Literal["image", "frame", "audio"]

# These point to a problem in the code or its settings, not in the file.
_PROGRAMMING_ERRORS = (ImportError, NameError, AttributeError, TypeError)
MAX_WHOLE_BYTES = 1 << 30  # the limit for an image or an audio file, which is read into memory


class MediaError(TrainfeedError, RuntimeError):
    """Raised when an image, a frame or an audio file cannot be read. `source` is None for bytes stored in the row."""

    def __init__(self, message: str, kind: Kind = "image", source: str | None = None, fault: Fault = "file") -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.source = source
        self.fault: Fault = fault


def path_of(media: object) -> str | None:
    """Return the path in a row's media value, or None. In a `datasets` mapping, bytes take priority over the path."""
    if isinstance(media, Mapping) and not media.get("bytes"):
        media = media.get("path")
    return media if isinstance(media, str) else None


def read(retries: Retries, kind: Kind, media: object, work: Callable[[], T], place: str | None = None) -> T:
    """Call `work` to read `media`, a value in a row, with retries. `place` is its path, if that is not its name."""
    path = path_of(media)
    name = None if path is None else display_name(path)
    try:
        if name is None:
            return work()
        return retries.run(name, work, place=lambda: place or name)
    except _PROGRAMMING_ERRORS:
        raise
    except Exception as raised:
        # Where `work` has named the file already, this caller knows better what kind it is.
        error = raised.__cause__ if isinstance(raised, MediaError) and raised.__cause__ else raised
        cause = places.without_secrets(cause_of(error))
        what = f"the {kind} stored in the row" if name is None else f"{kind} {name!r}"
        quotes_a_secret = places.without_secrets(str(error)) != str(error)
        failure = MediaError(f"Cannot read {what}: {cause}", kind, name, fault_of(error))
        raise failure from None if quotes_a_secret else error


def is_under(root: str, name: str) -> bool:
    """Return whether `name`, relative to `root`, is a file or a folder, with or without its fragment."""
    base, _ = fragments.split(name)
    if places.is_url_or_reference(name) or not base.strip():  # joined to the root, an empty name would be the root
        return False
    if places.is_url_or_reference(root):  # only reading it will tell
        return not any(map(os.path.exists, {name, base}))
    return any(os.path.exists(os.path.join(root, each)) for each in {name, base})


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
        path = path_of(media)
        return None if self._archives is None or path is None else self._archives.find(path, self.root)

    def member(self, path: str) -> Member | None:
        """Return the one file in an archive that `path` means, or None."""
        try:
            found = self._find(path)
        except OSError:
            return None
        return found if isinstance(found, Member) else None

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
            return read(retries, "image", image, functools.partial(self.image_or_itself, image))

        def fetch(original: Original, /, ele: dict[str, object], *args: object, **kwargs: object) -> object:
            image = ele.get("image", ele.get("image_url"))
            return original({**ele, "image": found(image)}, *args, **kwargs)

        def load(original: Original, /, image: object, *args: object, **kwargs: object) -> object:
            return original(found(image), *args, **kwargs)

        for name in ("qwen_vl_utils.vision_process", "qwen_omni_utils.v2_5.vision_process"):
            patches.when_imported(name, lambda module: patches.wrap_everywhere(module, "fetch_image", fetch))
        patches.when_imported("transformers.image_utils", lambda own: patches.wrap_everywhere(own, "load_image", load))

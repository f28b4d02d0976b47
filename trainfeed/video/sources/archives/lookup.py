"""Looks for a file in all the archives that `video_archives` names."""

import errno
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainfeed.errors import SettingsError
from trainfeed.runtime.console import count
from trainfeed.video.sources.archives import indexing
from trainfeed.video.sources.archives.index_files import (
    UTF_8,
    Archive,
    ArchiveCatalog,
    IndexFileError,
    IndexHeader,
    cache_folder,
    digest_of,
)
from trainfeed.video.sources.archives.matching import Matcher
from trainfeed.video.sources.archives.members import Folder, Member, Missing, ambiguous, describe, latest_versions
from trainfeed.video.sources.archives.volumes import archives_among

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MAX_PATH = 4096
_MAX_NAMED = 3  # damaged archives that one message names


@dataclass(frozen=True)
class _Loaded:
    catalog: ArchiveCatalog
    headers: list[IndexHeader]
    matcher: Matcher

    @classmethod
    def of(cls, paths: Sequence[str], encoding: str) -> "_Loaded":
        failed: set[Path] = set()
        while True:
            try:
                catalog = ArchiveCatalog([Archive.at(volumes, encoding) for volumes in archives_among(paths)])
                indexing.ensure(catalog)
                return cls(catalog, catalog.headers(), Matcher(catalog))
            except IndexFileError as error:
                if error.path in failed:
                    raise
                failed.add(error.path)


class Archives:
    """Finds files in a set of archives. It indexes them on creation, unless an earlier run did.

    Args:
        patterns: A path or a glob, or a list of them. `**` stands for any folders.
        encoding: The encoding of the names in a zip that does not give them in UTF-8.

    Raises:
        SettingsError: A pattern matches no file, an archive cannot be read, or the indexes cannot be written.
    """

    def __init__(self, patterns: Patterns, encoding: str = UTF_8) -> None:
        self._encoding = encoding
        self._files = _files_matching([patterns] if isinstance(patterns, str | os.PathLike) else patterns)
        self.has_zips = any(".zip" in os.path.basename(path).lower() for path in self._files)
        try:
            self._loaded = _Loaded.of(self._files, self._encoding)
        except OSError as error:
            advice = ""
            if os.path.dirname(str(error.filename)) not in map(os.path.dirname, self._files):
                advice = f" The indexes go in {str(cache_folder())!r}; set XDG_CACHE_HOME to choose another place."
            raise SettingsError(f"Cannot index video_archives: {error}.{advice}") from error

    @property
    def paths(self) -> list[str]:
        """Return the path of each archive, or of its first volume."""
        return [archive.path for archive in self._loaded.catalog.archives]

    @property
    def digest(self) -> str:
        """Return a hash of what the archives hold. It is the same for each node's copy of them."""
        top = os.path.commonpath([os.path.dirname(path) for path in self.paths])
        pairs = zip(self.paths, self._loaded.headers, strict=True)
        return digest_of(sorted((os.path.relpath(path, top), header.digest) for path, header in pairs))[:16]

    @property
    def flaws(self) -> list[str]:
        """Return a sentence, without its full stop, for each archive that is incomplete or damaged."""
        pairs = zip(self._loaded.catalog.archives, self._loaded.headers, strict=True)
        return [f"{archive.path!r} {archive.volumes.flaw or header.flaw}" for archive, header in pairs if header.flaw]

    def find(self, path: str, root: str = "") -> Member | Folder | Missing | None:
        """Return the member or folder that a row's path means, or None if the path is on disk or is not a path.

        Args:
            path: The path as the row gives it.
            root: The folder that relative paths start from, besides the working folder.

        Raises:
            OSError: The path matches two members, or an archive has changed and cannot be indexed again.
        """
        path = os.path.expanduser(path.removeprefix("file://"))
        if not _is_path(path) or os.path.exists(path) or (root and os.path.exists(os.path.join(root, path))):
            return None
        try:
            return self._find(path, root)
        except (IndexFileError, _Outdated):
            self._loaded = _Loaded.of(self._files, self._encoding)
            return self._find(path, root)

    def _find(self, path: str, root: str) -> Member | Folder | Missing:
        loaded = self._loaded
        catalog, rows = loaded.catalog, loaded.matcher.best_matches(path, root)
        if not rows:
            return Missing(os.path.join(root, path), self._why_absent(path))
        for number in {row.archive for row in rows}:
            _check_current(catalog.archives[number])
        rows = latest_versions(rows)
        first = rows[0]
        for other in rows[1:]:
            if not (first.packing == other.packing == "folder" and first.key == other.key):
                raise ambiguous(catalog, first, other)
        return Folder(catalog, rows) if first.packing == "folder" else Member(catalog, first)

    def _why_absent(self, path: str) -> str:
        loaded, flaws = self._loaded, self.flaws
        sentences = [f"there is no such file, on disk or in the {count(len(self.paths), 'archive')} of video_archives"]
        if row := loaded.matcher.same_file_name(path):
            sentences.append(f"The nearest is {describe(loaded.catalog, row)}, whose folders differ")
        elif not path.isascii() and self.has_zips:
            sentences.append(
                f"Names in a zip are read as {self._encoding}: set video_archive_encoding to another, such as gbk for "
                "a zip from Chinese Windows"
            )
        if len(flaws) > _MAX_NAMED:
            flaws[_MAX_NAMED:] = [f"Other incomplete or damaged archives: {len(flaws) - _MAX_NAMED:,}"]
        return ". ".join(sentences + flaws)


class _Outdated(OSError):
    """Signals that an archive has changed since it was indexed, or that its index is gone."""


def _check_current(archive: Archive) -> None:
    try:
        has_changed = archive.volumes.have_changed()
    except OSError:
        return  # reading it fails too, and that is where an outage is waited out
    if has_changed or not archive.index.exists():
        raise _Outdated(errno.ESTALE, f"its archive {archive.path!r} keeps changing")


def _is_path(text: str) -> bool:
    return 0 < len(text) <= _MAX_PATH and "\0" not in text and "://" not in text and not text.startswith("data:")


def _files_matching(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Return the files that match the patterns, sorted. A file with two names is listed once."""
    files: dict[str, str] = {}
    for pattern in map(os.path.expanduser, map(str, patterns)):
        matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        matches = [str(Path(path).absolute()) for path in matches if not os.path.isdir(path)]
        if not matches:
            raise SettingsError(
                f"video_archives has {pattern!r}, which matches no file. Give the archives themselves, with a glob "
                "such as '/data/**/*.tar.gz', or a list such as ['/data/*.zip', '/more/*.zip']."
            )
        for path in matches:
            files.setdefault(os.path.realpath(path), path)
    return sorted(files.values())

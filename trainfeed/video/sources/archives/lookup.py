"""Looks for a file in all the archives that `video_archives` names."""

import errno
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainfeed.errors import SettingsError
from trainfeed.runtime.console import count
from trainfeed.video.sources import places
from trainfeed.video.sources.archives import index
from trainfeed.video.sources.archives.contents import Parts, parts_of
from trainfeed.video.sources.archives.index import UTF_8, Archive, ArchiveCatalog, IndexFileError, MemberRecord
from trainfeed.video.sources.archives.members import Folder, Member, Missing, ambiguous, describe, latest_versions
from trainfeed.video.sources.archives.volumes import archives_among

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MAX_NAMED = 3  # damaged archives that one message names
_EXTENSION = re.compile(r"\.(tar\.gz|tgz|tar|zip)([._-]?(part[._-]?)?(a+|\d+))?$", re.IGNORECASE)  # or first volume's
_MAX_MATCHES = 10_000  # more than one is an error already, except for the parts of a folder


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
        self._files = files_matching([patterns] if isinstance(patterns, str | os.PathLike) else patterns)
        self.has_zips = any(".zip" in os.path.basename(path).lower() for path in self._files)
        try:
            self._finder = self._load()
        except OSError as error:
            advice = ""
            if os.path.dirname(str(error.filename)) not in map(os.path.dirname, self._files):
                folder = str(index.cache_folder())
                advice = f" The indexes go in {folder!r}; set XDG_CACHE_HOME to choose another place."
            raise SettingsError(f"Cannot index video_archives: {error}.{advice}") from error

    def _load(self) -> "_MemberFinder":
        """Index what has no index yet. A damaged index is deleted when it is read, so each gets a second try."""
        failed: set[Path] = set()
        while True:
            try:
                catalog = ArchiveCatalog([Archive.at(files, self._encoding) for files in archives_among(self._files)])
                index.ensure(catalog)
                return _MemberFinder(catalog)
            except IndexFileError as error:
                if error.path in failed:
                    raise
                failed.add(error.path)

    @property
    def paths(self) -> list[str]:
        """Return the path of each archive, or of its first volume."""
        return [archive.path for archive in self._finder.catalog.archives]

    @property
    def digest(self) -> str:
        """Return a hash of what the archives hold. It is the same for each node's copy of them."""
        top = os.path.commonpath([os.path.dirname(path) for path in self.paths])
        pairs = zip(self.paths, self._finder.headers, strict=True)
        return index.digest_of(sorted((os.path.relpath(path, top), header.digest) for path, header in pairs))[:16]

    @property
    def flaws(self) -> list[str]:
        """Return a sentence, without its full stop, for each archive that is incomplete or damaged."""
        pairs = zip(self._finder.catalog.archives, self._finder.headers, strict=True)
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
        if not path or not places.may_be_path(path):
            return None
        if os.path.exists(path) or (root and os.path.exists(os.path.join(root, path))):
            return None
        try:
            return self._find(path, root)
        except (IndexFileError, _Outdated):
            self._finder = self._load()
            return self._find(path, root)

    def _find(self, path: str, root: str) -> Member | Folder | Missing:
        finder = self._finder
        catalog, rows = finder.catalog, finder.best_matches(path, root)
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
        finder, flaws = self._finder, self.flaws
        sentences = [f"there is no such file, on disk or in the {count(len(self.paths), 'archive')} of video_archives"]
        if row := finder.same_file_name(path):
            sentences.append(f"The nearest is {describe(finder.catalog, row)}, whose folders differ")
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


def files_matching(patterns: Sequence[str | os.PathLike[str]]) -> list[str]:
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


class _Wanted:
    """Holds the ways to read the path that a row gives."""

    def __init__(self, path: str, root: str) -> None:
        self.is_absolute = os.path.isabs(path)
        # Where the file would be on disk.
        self.places = [parts_of(os.path.abspath(os.path.join(start, path))) for start in dict.fromkeys(["", root])]
        self.relative = parts_of(path)  # the path from the data set's top, or empty if that is unknown
        if self.is_absolute:
            top, place = parts_of(os.path.abspath(root)), self.places[0]
            self.relative = place[len(top) :] if root and place[: len(top)] == top else ()


class _MemberFinder:
    """Finds the members that a path means. Its folders must match, since a wrong match would train on another video."""

    def __init__(self, catalog: ArchiveCatalog) -> None:
        self.catalog, self.headers = catalog, catalog.headers()
        # Where tools unpack each archive: beside it, or into a folder of its name.
        paths = [archive.path for archive in catalog.archives]
        self._homes = [(parts_of(os.path.dirname(path)), parts_of(_EXTENSION.sub("", path))) for path in paths]
        self._home_names = {home[-1] for _, home in self._homes if home}

    def best_matches(self, path: str, root: str) -> list[MemberRecord]:
        """Return the members that match `path` best. A relative path starts from `root` or the working folder."""
        wanted = _Wanted(path, root)
        ends = {place[start:] for place in wanted.places for start in range(len(place))}
        if any(place and place[-1] in self._home_names for place in wanted.places):
            ends.add(())  # an archive may be one folder of frames
        rows = self.catalog.named(list(ends))
        in_place = [row for row in rows if any(place in wanted.places for place in self._unpacked(row))]
        if in_place and wanted.is_absolute:
            return in_place
        if exact := [row for row in rows if row in in_place or self._is_exact_match(row, wanted)]:
            return exact
        if not (relative := wanted.relative):
            return []
        ending = [row for row in rows if any(_ends_in(place, relative) for place in self._unpacked(row))]
        return list(dict.fromkeys(ending + self.catalog.ending_in(relative, _MAX_MATCHES)))

    def same_file_name(self, path: str) -> MemberRecord | None:
        """Return a member with the same file name in any folder, or None."""
        name = parts_of(path)[-1:]
        return next(iter(self.catalog.named([name]) or self.catalog.ending_in(name, 1)), None) if name else None

    def _unpacked(self, row: MemberRecord) -> Sequence[Parts]:
        return [home + row.parts for home in self._homes[row.archive]]

    def _is_exact_match(self, row: MemberRecord, wanted: _Wanted) -> bool:
        """Return whether the member has the wanted path, or would if its archive were unpacked in a folder above."""
        parts, (home, _) = row.parts, self._homes[row.archive]
        if parts and parts == wanted.relative:
            return True
        tops = [place[: len(place) - len(parts)] for place in wanted.places if _ends_in(place, parts)]
        return bool(parts) and any(home[: len(top)] == top for top in tops)


def _ends_in(parts: Parts, end: Parts) -> bool:
    return parts[len(parts) - len(end) :] == end

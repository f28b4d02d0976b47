"""Finds the members that a path means. A wrong match would train on another video, so the path's folders must match."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainfeed.video.sources.archives.entries import Parts, parts_of
from trainfeed.video.sources.archives.index_files import ArchiveCatalog, MemberRecord

_EXTENSION = re.compile(
    r"\.(tar\.gz|tgz|tar|zip)([._-]?(part[._-]?)?(a+|\d+))?$", re.IGNORECASE
)  # also of a first volume
_MAX_MATCHES = 10_000  # more than one is an error already, except for the parts of a folder


@dataclass(frozen=True)
class _Wanted:
    places: list[Parts]  # absolute: where the file would be on disk
    relative: Parts | None  # the path from the data set's top, if that is known
    is_absolute: bool

    @classmethod
    def of(cls, path: str, root: str) -> "_Wanted":
        places = [parts_of(os.path.abspath(os.path.join(start, path))) for start in dict.fromkeys(["", root])]
        relative: Parts | None = parts_of(path)
        if os.path.isabs(path):
            top = parts_of(os.path.abspath(root))
            relative = places[0][len(top) :] if root and places[0][: len(top)] == top else None
        return cls(places, relative or None, os.path.isabs(path))


class Matcher:
    """Matches the paths in rows against the members of a catalog."""

    def __init__(self, catalog: ArchiveCatalog) -> None:
        self._catalog = catalog
        # Where tools unpack each archive: beside it, or into a folder of its name.
        self._homes = [(parts_of(os.path.dirname(each.path)), _bare(each.path)) for each in catalog.archives]
        self._home_names = {home[-1] for _, home in self._homes if home}

    def best_matches(self, path: str, root: str) -> list[MemberRecord]:
        """Return the members that match `path` best. A relative path starts from `root` or the working folder."""
        wanted = _Wanted.of(path, root)
        ends = {place[start:] for place in wanted.places for start in range(len(place))}
        if any(place and place[-1] in self._home_names for place in wanted.places):
            ends.add(())  # an archive may be one folder of frames
        rows = self._catalog.named(list(ends))
        in_place = [row for row in rows if any(place in wanted.places for place in self._unpacked(row))]
        if in_place and wanted.is_absolute:
            return in_place
        if whole := [row for row in rows if row in in_place or self._is_whole_path(row, wanted)]:
            return whole
        if (relative := wanted.relative) is None:
            return []
        ending = [row for row in rows if any(_ends_in(place, relative) for place in self._unpacked(row))]
        return list(dict.fromkeys(ending + self._catalog.ending_in(relative, _MAX_MATCHES)))

    def same_file_name(self, path: str) -> MemberRecord | None:
        """Return a member with the same file name in any folder, or None."""
        name = parts_of(path)[-1:]
        return next(iter(self._catalog.named([name]) or self._catalog.ending_in(name, 1)), None) if name else None

    def _unpacked(self, row: MemberRecord) -> Sequence[Parts]:
        return [home + row.parts for home in self._homes[row.archive]]

    def _is_whole_path(self, row: MemberRecord, wanted: _Wanted) -> bool:
        """Return whether the member has the wanted path, or would if its archive were unpacked in a folder above."""
        parts, (home, _) = row.parts, self._homes[row.archive]
        if parts == wanted.relative:
            return True
        tops = [place[: len(place) - len(parts)] for place in wanted.places if _ends_in(place, parts)]
        return bool(parts) and any(home[: len(top)] == top for top in tops)


def _ends_in(parts: Parts, end: Parts) -> bool:
    return parts[len(parts) - len(end) :] == end


def _bare(path: str) -> Parts:
    return parts_of(_EXTENSION.sub("", path))

"""Reads the volumes that `split` has cut an archive into as one file. Any other archive is a single volume."""

import bisect
import errno
import glob
import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from trainfeed.video.sources.stored import SizedFile, Stamp, stamp_of

# The name that the volumes share, and a counter: x.tar.part.aa, x.tar.partaa, x.tar.gz.00, x.zip.001
_NAME = re.compile(r"(.*(?:[._-]|part|\.tar|\.t?gz|\.zip))([0-9]+|[a-z]{2}|a[a-z]{2,3}|z[a-z]{3})")
_START = re.compile(rb"(\x1f\x8b\x08)|(PK\x03\x04)|.{257}(?P<tar>ustar)", re.DOTALL)
_TAR_END = bytes(1024)


@dataclass(frozen=True)
class Volumes:
    """Describes one version of an archive's volumes, up to the first that is short or missing."""

    paths: tuple[str, ...]
    stamps: tuple[Stamp, ...]
    flaw: str = ""  # names the volume at fault, in case the archive turns out to be incomplete

    @classmethod
    def at(cls, paths: Sequence[str], flaw: str = "") -> "Volumes":
        """Describe the volumes at `paths`, and leave out those after a short one."""
        stamps = tuple(stamp_of(os.stat(path)) for path in paths)
        sizes = [size for size, _, _ in stamps]
        # All but the last have one size. `split -n` adds the remainder to the last, or a byte to each of the first.
        full = max([*sizes[:-1], sizes[-1] - len(sizes) + 1])
        if sizes != sorted(sizes, reverse=True) or sizes[0] - sizes[-1] > 1:
            for count, size in enumerate(sizes[:-1], 1):
                if size < full:
                    flaw = f"has a short volume: {paths[count - 1]!r} has only {size:,} bytes (download it again)"
                    return cls(tuple(paths[:count]), stamps[:count], flaw)
        return cls(tuple(paths), stamps, flaw)

    def have_changed(self) -> bool:
        """Return whether any volume on disk now has another size or other times."""
        return self.stamps != tuple(stamp_of(os.stat(path)) for path in self.paths)

    def check(self, number: int, status: os.stat_result) -> None:
        """Raise OSError if `status` shows that volume `number` has changed."""
        if stamp_of(status) != self.stamps[number]:
            raise OSError(errno.ESTALE, f"its archive {self.paths[number]!r} changed while it was read")


class JoinedFile(SizedFile):
    """Reads the volumes as one file, with one open at a time. It raises OSError if that one has changed."""

    def __init__(self, volumes: Volumes) -> None:
        self._starts = [0, *accumulate(size for size, _, _ in volumes.stamps)]
        super().__init__(self._starts[-1])
        self.name, self._volumes = volumes.paths[0], volumes
        self._open(0)

    def _open(self, number: int) -> None:
        self._number, self._file = -1, io.FileIO(self._volumes.paths[number])
        self._volumes.check(number, os.fstat(self._file.fileno()))
        self._number = number

    def readinto(self, buffer: Any, /) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        while view and self._position < self._size:
            if (number := bisect.bisect(self._starts, self._position) - 1) != self._number:
                self._file.close()
                self._open(number)
            if not (count := os.preadv(self._file.fileno(), [view], self._position - self._starts[number])):
                break
            view, self._position = view[count:], self._position + count
        return self._position - start

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def archives_among(paths: Sequence[str]) -> Iterator[Volumes]:
    """Yield each archive that these files belong to. One volume brings in the others, which lie beside it."""
    series: dict[tuple[str, bool], list[str]] = {}
    for path in paths:
        key = (name[1], name[2].isdigit()) if (name := _as_volume(path)) else None
        if key and key not in series and series.setdefault(key, _counters(*key)):
            yield _joined(key[0], series[key])
        elif not key or not series[key]:
            yield Volumes.at([path])


def _as_volume(path: str) -> re.Match[str] | None:
    is_gzip = path.endswith(".gz") and not os.path.exists(path[:-1] + "y")  # or else it is the 182nd volume
    return None if is_gzip else _NAME.fullmatch(path)


def _counters(prefix: str, is_numbered: bool) -> list[str]:
    """Return the volumes' counters in order, or none if the files only have names like those of volumes."""
    names = filter(None, map(_as_volume, filter(os.path.isfile, glob.glob(f"{glob.escape(prefix)}*"))))
    counters = [name[2] for name in names if name[1] == prefix and name[2].isdigit() == is_numbered]
    counters.sort(key=lambda counter: (len(counter), counter))
    ends = [_ends(prefix + counter) for counter in counters]
    are_separate = any(may_end and kind == then == ends[0][0] for (kind, may_end), (then, _) in pairwise(ends))
    return [] if are_separate or not (is_numbered or min(counters, default="b") < "b") else counters


def _ends(path: str) -> tuple[int | None, bool]:
    """Return which kind of archive a file starts, if any, and whether that archive may also end in it."""
    with io.FileIO(path) as file:
        start = _START.match(file.read(262))
        file.seek(max(file.seek(0, io.SEEK_END) - len(_TAR_END), 0))
        return (start.lastindex, not start["tar"] or file.read() == _TAR_END) if start else (None, False)


def _joined(prefix: str, counters: list[str]) -> Volumes:
    first, paths = counters[0], [prefix + counter for counter in counters]
    lacks = "lacks its volume {!r} (download it)".format
    if first.strip("0a") and not _ends(paths[0])[0]:
        earlier = str(int(first) - 1).zfill(len(first)) if first.isdigit() else "a" * len(first)
        return Volumes.at(paths[:1], lacks(prefix + earlier))
    for count, (counter, found) in enumerate(pairwise(counters), 1):
        if found not in (wanted := _after(counter), wanted + "00", wanted + "aa"):  # split goes from 89 to 9000
            return Volumes.at(paths[:count], lacks(prefix + wanted))
    short = " or ".join(map(repr, paths[-1:] if len(paths) > 2 else paths))  # of two, the sizes cannot tell which
    flaw = f"is incomplete: its volume {prefix + _after(counters[-1])!r} may be missing, or {short} short (download it)"
    return Volumes.at(paths, flaw)


def _after(counter: str) -> str:
    if counter.isdigit():
        return str(int(counter) + 1).zfill(len(counter))
    return _after(counter[:-1] or "`") + "a" if counter[-1] == "z" else counter[:-1] + chr(ord(counter[-1]) + 1)

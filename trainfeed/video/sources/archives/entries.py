"""Describes what an archive holds, in the same form for every format."""

import errno
import unicodedata
from dataclasses import dataclass, field
from typing import BinaryIO, Literal, NamedTuple

Parts = tuple[str, ...]  # a path, split at each slash
# plain and gzip: in a tar, where the offset is that of the bytes. stored and deflated: in a zip, that of their header.
Packing = Literal["folder", "plain", "gzip", "stored", "deflated"]

CUT_SHORT = "the archive is cut short inside it (download the archive again)"


class Entry(NamedTuple):
    """Describes one file in an archive."""

    name: str
    packing: Packing
    offset: int = 0
    size: int = 0
    flaw: str = ""  # why it cannot be read
    version: int = 0  # its checksum, or else its time


class SeekPoint(NamedTuple):
    """Describes a position in a gzip file from which it can be inflated."""

    start: int  # among the inflated bytes
    offset: int  # of the first whole byte, in the file
    bits: int  # how many bits before that byte it begins
    window: bytes  # the inflated bytes before it, deflated


@dataclass
class Listing:
    """Holds the result of listing one archive."""

    entries: list[Entry] = field(default_factory=list)  # files, in the archive's order
    points: list[SeekPoint] = field(default_factory=list)
    flaw: str = ""  # of the archive as a whole, in words that follow its name


def damaged(cause: object) -> OSError:
    """Return the error for bytes that were read correctly but are wrong, so that a retry cannot help."""
    return OSError(errno.EBADMSG, f"its archive is damaged there: {cause}")


def is_damage(error: OSError) -> bool:
    """Return whether `damaged` made this error."""
    return error.errno == errno.EBADMSG


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from `offset` on."""
    file.seek(offset)
    return file.read(size)


def link_flaw(target: str = "") -> str:
    """Return the reason why a link cannot be read."""
    return f"it is a link{f' to {target!r}' if target else ''}, and links in archives are never followed"


def parts_of(path: str) -> Parts:
    """Split and normalize a path: Windows writes backslashes, and macOS splits accents off. Only leading `..` stay."""
    text = unicodedata.normalize("NFC", path.encode(errors="replace").decode())
    parts: list[str] = []
    for part in text.replace("\\", "/").split("/"):
        if part == ".." and parts and parts[-1] != "..":
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    return tuple(parts)

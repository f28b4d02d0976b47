"""Lists the files in a tar or a tar.gz."""

import tarfile
from typing import BinaryIO, cast

from trainfeed.video.sources.archives import gzip_seek
from trainfeed.video.sources.archives.contents import Gzipped, MemberFile
from trainfeed.video.sources.archives.entries import CUT_SHORT, Entry, Listing, Packing, is_damage, link_flaw

NO_ARCHIVE = "is not a zip, tar or tar.gz file, or its start is lost"
_MAX_PADDING = 1 << 20


def list_gzipped(file: BinaryIO, size: int) -> Listing:
    """List a tar.gz of `size` bytes, with its seek points."""
    points, is_intact = gzip_seek.find_points(file, size)
    inflated = points[-1].start if points else 0
    with MemberFile(file, Gzipped(0, inflated, points)) as tar:
        listing = list_tar(cast(BinaryIO, tar), inflated, "gzip")
    listing.points = points
    if not is_intact and not listing.flaw:
        listing.flaw = "fails its checksum, so one of its files may be damaged (download it again)"
    return listing


def list_tar(file: BinaryIO, size: int, packing: Packing = "plain") -> Listing:
    """List a tar of `size` bytes. If it is damaged, list the files up to the damage."""
    entries, end = [], 0
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            while (member := tar.next()) is not None:
                end = tar.offset
                if not member.isdir():
                    flaw = _flaw(member, size)
                    entries.append(
                        Entry(member.name, packing, member.offset_data, member.size, flaw, int(member.mtime))
                    )
    except tarfile.TarError:
        pass  # what follows the last member tells more
    except OSError as error:
        if not is_damage(error):
            raise
    file.seek(end)
    if size - end <= _MAX_PADDING and file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
        return Listing(entries)
    if not end:
        return Listing(flaw=NO_ARCHIVE)
    return Listing(entries, flaw="is cut short or damaged, and its later files are lost (download it again)")


def _flaw(member: tarfile.TarInfo, archive_size: int) -> str:
    if member.issym() or member.islnk():
        return link_flaw(member.linkname)
    if not member.isfile() or member.issparse():
        return "it is a sparse file or a device, which cannot be read in place"
    return CUT_SHORT if member.offset_data + member.size > archive_size else ""

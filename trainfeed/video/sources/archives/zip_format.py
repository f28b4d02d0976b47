"""Lists the files in a zip, inflates them, and checks their CRCs."""

import contextlib
import mmap
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from trainfeed.video.sources.archives import contents
from trainfeed.video.sources.archives.contents import CUT_SHORT, Entry, Listing, Packing, damaged, read_at

MAGIC = b"PK\x03\x04"
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_ENCRYPTED, _SIZES_FOLLOW, _UTF_8 = 1, 1 << 3, 1 << 11
_CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS = 1024  # each holds an inflater, of up to 100 kB
_INPUT_BYTES = 1 << 16  # an inflater keeps what it has not used
_ZIP64_FIELD, _SEE_ZIP64 = 1, 0xFFFFFFFF
_UNICODE_PATH_FIELD = 0x7075
_PACKINGS: dict[int, Packing] = {zipfile.ZIP_STORED: "stored", zipfile.ZIP_DEFLATED: "deflated"}


class _Header(NamedTuple):
    """Holds the local file header, which comes before each member."""

    magic: bytes
    flags: int
    method: int
    checksum: int
    packed_size: int
    size: int
    name_bytes: int
    extra_bytes: int


def header_at(file: BinaryIO, offset: int) -> tuple[_Header, int]:
    """Return the header at `offset`, and where its member's bytes start."""
    data = read_at(file, offset, _HEADER.size)
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        raise damaged("its header is gone")
    header = _Header(*_HEADER.unpack(data))
    return header, offset + _HEADER.size + header.name_bytes + header.extra_bytes


class Deflated(contents.BlockContents):
    """Reads a deflated zip member. It has no seek points, so the inflater's state is saved at each block reached."""

    def __init__(self, offset: int, size: int) -> None:
        super().__init__(offset, size, range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)))
        self._states = [(zlib.decompressobj(-zlib.MAX_WBITS), offset)]  # at each block that has been reached

    def _inflate(self, archive: BinaryIO, block: int) -> bytes:
        for earlier in range(len(self._states) - 1, block):
            self._keep(earlier, self._inflate_reached(archive, earlier))
        return self._inflate_reached(archive, block)

    def _inflate_reached(self, archive: BinaryIO, block: int) -> bytes:
        state, offset = self._states[block]
        inflater, missing, pieces = state.copy(), self._length(block), []
        while missing:
            packed = read_at(archive, offset, _INPUT_BYTES)
            try:
                pieces.append(inflater.decompress(packed, missing))
            except zlib.error as error:
                raise damaged(error) from None
            offset += len(packed) - len(inflater.unconsumed_tail)
            missing -= len(pieces[-1])
            if missing and (inflater.eof or not packed):
                raise damaged("it ends too soon")
        if block + 1 == len(self._states):
            self._states.append((inflater, offset))
        return b"".join(pieces)


def check_member(file: BinaryIO, offset: int, size: int) -> None:
    """Read a whole member, and raise OSError unless it has the CRC that is stored with it."""
    header, position = header_at(file, offset)
    checksum = 0
    if header.method == zipfile.ZIP_STORED:
        for start in range(0, size, _CHUNK_BYTES):
            checksum = zlib.crc32(read_at(file, position + start, min(_CHUNK_BYTES, size - start)), checksum)
        position += size
    else:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        while not inflater.eof and (packed := read_at(file, position, _CHUNK_BYTES)):
            try:
                checksum = zlib.crc32(inflater.decompress(packed, 4 * _CHUNK_BYTES), checksum)
            except zlib.error as error:
                raise damaged(error) from None
            position += len(packed) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
    expected = header.checksum
    if header.flags & _SIZES_FOLLOW:
        descriptor = read_at(file, position, 8).removeprefix(_DESCRIPTOR_MAGIC)  # the magic is optional
        expected = int.from_bytes(descriptor[:4], "little")
    if checksum != expected:
        raise damaged("it fails its checksum (download the archive again)")


def list_zip(file: BinaryIO, encoding: str) -> Listing:
    """List a zip's files. `encoding` applies to the names that the zip does not give in UTF-8."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        if any(member.header_offset < 0 for member in members):
            raise zipfile.BadZipFile("bytes are missing before its directory")
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        with open(file.name, "rb") as first, mmap.mmap(first.fileno(), 0, access=mmap.ACCESS_READ) as data:
            entries = list(_walk(data, encoding))
        return Listing(entries, flaw="is cut short or damaged, and its later files may be lost (download it again)")
    entries = [_entry(member, encoding) for member in members]
    return Listing([entry for entry in entries if not entry.name.endswith(("/", "\\"))])


def _name(member: zipfile.ZipInfo, encoding: str) -> str:
    if member.flag_bits & _UTF_8:
        return member.filename
    stored, extra = member.orig_filename.encode("cp437"), member.extra
    with contextlib.suppress(UnicodeError):
        while len(extra) >= 4:
            field, length = struct.unpack_from("<HH", extra)
            # The field has the CRC of the name that it translates, since a tool may rename the member and keep it.
            if field == _UNICODE_PATH_FIELD and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(stored)):
                return extra[9 : 4 + length].decode()
            extra = extra[4 + length :]
        return stored.decode(encoding)
    return member.filename


def _entry(member: zipfile.ZipInfo, encoding: str, flaw: str = "") -> Entry:
    name = _name(member, encoding)
    if stat.S_ISLNK(member.external_attr >> 16):
        flaw = contents.link_flaw()
    elif member.flag_bits & _ENCRYPTED:
        flaw = "it is encrypted"
    elif member.compress_type not in _PACKINGS:
        flaw = f"it is packed with zip method {member.compress_type}; only stored and deflated files are read in place"
    packing = _PACKINGS.get(member.compress_type, "stored")
    return Entry(name, packing, member.header_offset, member.file_size, flaw, member.CRC)


def _walk(data: mmap.mmap, encoding: str) -> Iterator[Entry]:
    """Yield the entries by going from header to header, for a zip that has lost the directory at its end."""
    offset = 0
    while data[offset : offset + len(MAGIC)] == MAGIC and offset + _HEADER.size <= len(data):
        header = _Header(*_HEADER.unpack_from(data, offset))
        name_end = offset + _HEADER.size + header.name_bytes
        start = name_end + header.extra_bytes
        if start > len(data):
            return
        name = data[offset + _HEADER.size : name_end].decode("utf-8" if header.flags & _UTF_8 else "cp437", "replace")
        if header.flags & _SIZES_FOLLOW:
            size, end = _from_descriptor(data, start)
        else:
            size, packed_size = _sizes(header, data[name_end:start])
            end = start + packed_size
        if not name.endswith(("/", "\\")):
            member = zipfile.ZipInfo(name)
            member.flag_bits, member.compress_type, member.CRC = header.flags, header.method, header.checksum
            member.header_offset, member.file_size = offset, size
            member.extra = data[name_end:start]
            yield _entry(member, encoding, CUT_SHORT if end > len(data) else "")
        offset = end


def _sizes(header: _Header, extra: bytes) -> tuple[int, int]:
    """Return a member's uncompressed and compressed sizes."""
    while _SEE_ZIP64 in (header.size, header.packed_size) and len(extra) >= 20:
        field, length, size, packed_size = struct.unpack_from("<HHQQ", extra)
        if field == _ZIP64_FIELD:
            return size, packed_size
        extra = extra[4 + length :]
    return header.size, header.packed_size


def _from_descriptor(data: mmap.mmap, start: int) -> tuple[int, int]:
    """Return a member's size and its end, if a tool that could not seek wrote the sizes after the bytes."""
    at = start - 1
    while (at := data.find(_DESCRIPTOR_MAGIC, at + 1)) >= 0:
        for form in ("<8xII", "<8xQQ"):
            end = at + struct.calcsize(form)
            if end <= len(data) and b"PK".startswith(data[end : end + 2]):
                packed_size, size = struct.unpack_from(form, data, at)
                if packed_size == at - start and (size or packed_size <= 2):  # or else it is half of a longer form
                    return size, end
    return 0, len(data) + 1

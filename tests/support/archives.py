"""Archives as the usual tools write them."""

import io
import struct
import subprocess
import tarfile
import zipfile
import zlib
from pathlib import Path
from unittest import mock

KINDS = ("stored.zip", "deflated.zip", "zip64.zip", "streamed.zip", "streamed64.zip", "plain.tar", "gzip.tar.gz")


class _Pipe(io.RawIOBase):
    """It cannot seek, so a zip's sizes follow each member."""

    def __init__(self, file):
        self.write = file.write

    def flush(self):
        pass


def pack(path, members):
    """`members` maps names to bytes or files. The end of `path` is one of KINDS, or any .zip, .tar or .tar.gz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    members = {name: data.read_bytes() if isinstance(data, Path) else data for name, data in members.items()}
    if path.suffix == ".zip":
        _zip(path, members)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def split(path, size, suffix=".", *options):
    """Cut an archive into volumes with the `split` command, delete it, and return the volumes in order."""
    subprocess.run(["split", *(["-b", str(size)] if size else []), *options, path, f"{path}{suffix}"], check=True)
    path.unlink()
    return sorted(path.parent.glob(f"{path.name}{suffix}*"))


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def zip_in_gbk(path, name, data, has_field):
    """As Chinese Windows writes it, with or without the Unicode Path field."""
    stored = name.encode("gbk")
    member = zipfile.ZipInfo("x" * len(stored))
    if has_field:
        field = struct.pack("<BI", 1, zlib.crc32(stored)) + name.encode()
        member.extra = struct.pack("<HH", 0x7075, len(field)) + field
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, data)
    path.write_bytes(path.read_bytes().replace(member.filename.encode(), stored))
    return path


def _zip(path, members):
    method = zipfile.ZIP_STORED if path.name.endswith(("stored.zip", "streamed64.zip")) else zipfile.ZIP_DEFLATED
    is_64 = path.name.endswith("64.zip")
    with (
        mock.patch.object(zipfile, "ZIP64_LIMIT", 0 if is_64 else zipfile.ZIP64_LIMIT),  # as if it were over 4 GiB
        open(path, "wb") as file,
        zipfile.ZipFile(_Pipe(file) if "streamed" in path.name else file, "w", method) as archive,
    ):
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=is_64) as member:
                member.write(data)

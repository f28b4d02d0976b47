"""Archives as the usual tools write them."""

import io
import tarfile
import zipfile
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

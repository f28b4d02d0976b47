"""Reads and writes a run's JSON and JSON-lines files. Each record has a format version, and no secrets."""

import errno
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainfeed.errors import TrainfeedError
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.redaction import redact, redact_text

FORMAT_VERSION = 1
FOLDER = "trainfeed"
EVALUATION_FOLDER = "evaluation"  # inside FOLDER, for an evaluation or prediction without training
Record = dict[str, Any]  # a JSON object
_LOST_DATA = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


def flush(*paths: Path) -> None:
    """Wait until these files or folders are on the disk. Raise OSError if the storage could not keep their data."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _LOST_DATA:  # other errors mean that there is no fsync here, as on some mounted buckets
                raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then replaces `path`. Even a power loss leaves the old file or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield part
        flush(part)
        os.replace(part, path)
        flush(path.parent)
    finally:
        part.unlink(missing_ok=True)


def write_text(path: Path, text: Iterable[str]) -> None:
    """Replace a file atomically. The text is not redacted, because a copy of a config needs its passwords to run."""
    with replacing(path) as part, open(part, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(text)


def _encoded(record: Record, indent: int | None = None) -> str:
    versioned = {"format_version": FORMAT_VERSION, **redact(record)}
    text = json.dumps(versioned, ensure_ascii=False, indent=indent, default=lambda value: redact_text(str(value)))
    return text + "\n"


def _checked(record: object, path: Path) -> Record:
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        raise ValueError("it has no format_version")
    if version > FORMAT_VERSION:
        raise TrainfeedError(f"{str(path)!r} has format {version}, from a newer trainfeed. Upgrade trainfeed.")
    return record


def write(path: Path, document: Record) -> None:
    """Write a JSON document atomically, with its format version and without secrets."""
    write_text(path, [_encoded(document, 1)])


def read(path: Path) -> Record | None:
    """Return a JSON document, or None if the file does not exist. Raise TrainfeedError if it is damaged or too new."""
    try:
        return _checked(json.loads(path.read_bytes()), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise TrainfeedError(f"{str(path)!r} is damaged ({error}). Restore it or delete it.") from None


class JsonLinesLog:
    """A file of JSON lines that can be appended to and read incrementally."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_up_to = 0

    @never_fatal
    def restart(self, keep_to_step: int, earlier: Path | None = None) -> None:
        """Keep the lines of steps 1 to `keep_to_step`, taking them from the folder of an earlier run if given."""
        source = earlier / self.path.name if earlier and (earlier / self.path.name).exists() else self.path
        kept = JsonLinesLog(source).new_lines() if keep_to_step else ()
        write_text(self.path, (_encoded(line) for line in kept if 0 < (line.get("step") or 0) <= keep_to_step))

    @never_fatal
    def append(self, records: Iterable[Record]) -> None:
        """Add records to the end of the file."""
        with open(self.path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(map(_encoded, records))

    def new_lines(self) -> Iterator[Record]:
        """Yield the records that this object has not read yet. Incomplete and damaged lines are skipped."""
        if not self.path.is_file():
            return
        with open(self.path, "rb") as file:
            file.seek(self._read_up_to)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._read_up_to += len(line)
                try:
                    yield _checked(json.loads(line), self.path)
                except ValueError:
                    continue

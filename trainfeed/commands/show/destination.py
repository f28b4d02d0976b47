"""Writes the file that `--out` names. It may replace an earlier page, but no other file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files

_MARK = b'<meta name="generator" content="trainfeed show">'
_HEAD_BYTES = 1024


@contextmanager
def _explained(path: Path) -> Iterator[Path]:
    try:
        yield path.resolve()  # so that a link stays a link
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        cause = getattr(error, "strerror", None) or error
        raise TrainfeedError(f"Cannot write {str(path)!r}: {cause}. Give another --out.") from None


def check(path: Path) -> None:
    """Raise an error if the page cannot be written. Call this before loading the data, which can take minutes."""
    with _explained(path) as target:
        if target.is_dir():
            raise TrainfeedError(f"--out {str(path)!r} is a folder. Name a file, such as {str(path / 'show.html')!r}.")
        if target.exists() and not _may_be_replaced(target):
            raise TrainfeedError(
                f"--out {str(path)!r} exists and is not a page of `trainfeed show`, so it is left alone. "
                "Give another --out."
            )
        tempfile.TemporaryFile(dir=next(folder for folder in target.parents if folder.exists())).close()


def _may_be_replaced(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or _MARK in head


def write(path: Path, page: str) -> None:
    """Write the page, after checking `path` again."""
    check(path)
    with _explained(path) as target:
        json_files.write_text(target, [page])

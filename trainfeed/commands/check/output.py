"""Writes what `check --out` asks for: the list of bad media, and a copy of each data file without its bad rows."""

import itertools
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

import pyarrow

from trainfeed.commands.check.copies import copy_without
from trainfeed.commands.check.findings import media_file
from trainfeed.errors import TrainfeedError
from trainfeed.rows.events import IN_A_BAD_PACK, NOT_TRAINED, RowEvent
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import json_files
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record

BAD_MEDIA = "bad_media.txt"
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")  # in a path, these could start another line
_LISTED = 4


def _version(file: str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class Output:
    """Chooses a name in `folder` for each copy, and later writes them. It never replaces a file."""

    def __init__(self, folder: Path, catalog: RowCatalog, from_disk: bool) -> None:
        """Raise now, before the rows are checked, if the folder cannot be used."""
        self._folder, self._catalog, self._from_disk = folder, catalog, from_disk
        self._parts: dict[str, tuple[str, int, Path]] = {}  # by real path: its name, its rows, and its copy
        taken = {BAD_MEDIA}
        for source in catalog.sources:
            path = Path(os.path.abspath(source.name))
            if path.is_dir() and Path(os.path.realpath(folder)).is_relative_to(path.resolve()):
                raise TrainfeedError(f"--out is inside the dataset {source.name!r}. Choose another folder.")
            parts = [part for part in source.parts() if os.path.realpath(part[0]) not in self._parts]
            names = itertools.chain([path.name], (f"{path.stem}-{n}{path.suffix}" for n in itertools.count(2)))
            name = next(name for name in names if name.casefold() not in taken)
            for file, _, rows in parts:
                taken.add(name.casefold())
                target = folder / name / os.path.basename(file) if file != source.name else folder / name
                self._parts[os.path.realpath(file)] = file, rows, target
            if parts:
                self._refuse_if_taken(folder / name)
        self._refuse_if_taken(folder / BAD_MEDIA)
        self._versions = {file: _version(file) for file, _, _ in self._parts.values() if os.path.isfile(file)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TrainfeedError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None

    @staticmethod
    def _refuse_if_taken(path: Path) -> None:
        if os.path.lexists(path):
            raise TrainfeedError(f"{str(path)!r} exists, and check replaces no file. Give --out a new folder.")

    def write(self, events: Iterable[RowEvent], archived: Mapping[str, str]) -> Record:
        """Write the files, and return what `--json` says of them. `archived` has the full name of each member."""
        removed, media, unsure = defaultdict[str, set[int]](set), dict[str, None](), set()
        for event in events:
            if event.fault == "passing" or event.reason == IN_A_BAD_PACK:  # the row itself may be good
                unsure.add(event.row)
                continue
            if event.action in (*NOT_TRAINED, "damaged") and (file := media_file(event)):
                media[archived.get(file, file)] = None
            place = self._catalog.place(event.row)
            if event.action in NOT_TRAINED and place.file and place.row:
                removed[place.file].add(place.row - 1)
        by_real_path = defaultdict[str, set[int]](set)
        for file, indices in removed.items():
            by_real_path[os.path.realpath(file)] |= indices
        listing = self._folder / BAD_MEDIA
        self._refuse_if_taken(listing)
        try:
            json_files.write_text(listing, (_CONTROL.sub(lambda c: repr(c[0])[1:-1], path) + "\n" for path in media))
        except OSError as error:
            raise TrainfeedError(f"Cannot write {str(listing)!r}: {error.strerror}.") from None
        copies = []
        for real, (file, rows, target) in self._parts.items():
            if file in self._versions or by_real_path[real]:
                copy: Record = {"file": file, "copy": str(target), "removed": len(by_real_path[real]), "refused": None}
                try:
                    self._copy(file, target, rows, by_real_path[real])
                except (ValueError, OSError, pyarrow.ArrowException) as error:
                    copy.update(copy=None, removed=0, refused=str(error))
                copies.append(copy)
        return {"bad_media": str(listing), "media_files": len(media), "copies": copies, "kept_rows": len(unsure)}

    def _copy(self, file: str, target: Path, rows: int, removed: Set[int]) -> None:
        if file not in self._versions:
            raise ValueError("it is not a local file. Name the data files themselves in the config")
        if self._from_disk:
            raise ValueError("it may have changed since the tokenized_path was made. Check without tokenized_path")
        if removed and len(removed) == rows:
            raise ValueError("every row is bad. Fix the cause, or take the file out of the config")
        target.parent.mkdir(exist_ok=True)
        part = target.with_name(f".{uuid.uuid4().hex}")  # so that a kill leaves no short copy
        try:
            if removed:
                copy_without(Path(file), part, rows, removed)
            else:
                shutil.copyfile(file, part)
            if _version(file) != self._versions[file]:
                raise ValueError("it changed during the check. Run the check again")
            self._refuse_if_taken(target)
            part.rename(target)
        finally:
            part.unlink(missing_ok=True)


def describe(written: Record) -> list[str]:
    """Return the lines to print for what `Output.write` returned. Files that were refused come first."""
    lines = [f"Wrote {written['bad_media']!r}, which lists {count(written['media_files'], 'file')}."]
    copies = sorted(written["copies"], key=lambda copy: (not copy["refused"], -copy["removed"]))
    for copy in copies[:_LISTED]:
        if copy["refused"]:
            lines.append(f"No copy of {copy['file']!r} was written: {copy['refused']}.")
        else:
            lines.append(f"Wrote {copy['copy']!r}: {copy['file']!r} without {count(copy['removed'], 'bad row')}.")
    if rest := copies[_LISTED:]:
        lines.append(f"Of {count(len(rest), 'more data file')}, {sum(not c['refused'] for c in rest):,} were copied.")
    if written["kept_rows"]:
        lines.append(f"Kept {count(written['kept_rows'], 'row')} that failed, but may be good. Check the copies again.")
    return lines

"""Writes what `check --out` asks for: the list of bad media, and a copy of each data file without its bad rows."""

import itertools
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow

from trainfeed.commands.check.copies import copy_without, texts_in
from trainfeed.commands.check.findings import media_file
from trainfeed.errors import TrainfeedError
from trainfeed.rows import events
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.row_ids import ROW_BITS
from trainfeed.runtime import json_files
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record

BAD_MEDIA = "bad_media.txt"
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")  # in a path, these could start another line
_LISTED = 4
# A row that is lost for any other reason, such as its place in a pack, may be good.
_OWN_FAULTS = (
    *(events.UNREADABLE, events.UNREADABLE_IMAGE, events.UNREADABLE_AUDIO, events.INVALID),
    *(events.OVER_LENGTH, events.CUTS_MEDIA, events.CANNOT_FIT, events.NO_LABEL),
)


class Output:
    """Chooses a name in `folder` for each copy, and later writes them. It never replaces a file."""

    def __init__(self, folder: Path, provenance: Provenance, from_disk: bool) -> None:
        """Raise now, before the rows are checked, if the folder cannot be used."""
        self._folder, self._provenance, self._from_disk = folder, provenance, from_disk
        self._parts: dict[str, tuple[str, int, Path]] = {}  # by real path: its name, its rows, and its copy
        taken = {BAD_MEDIA}
        for source in provenance.catalog.sources:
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
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TrainfeedError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None

    @staticmethod
    def _refuse_if_taken(path: Path) -> None:
        if os.path.lexists(path):
            raise TrainfeedError(f"{str(path)!r} exists, and check replaces no file. Give --out a new folder.")

    def write(self, found: Iterable[events.RowEvent], archived: Mapping[str, str], unchecked: int) -> Record:
        """Write the files, and return what `--json` says of them. `archived` has the full name of each member."""
        bad_rows, media, unsure = defaultdict[str, list[int]](list), dict[str, None](), set()
        for event in found:
            is_lost = event.action in events.NOT_TRAINED
            if is_lost and (event.fault == "passing" or event.reason not in _OWN_FAULTS):
                unsure.add(event.row)
                continue
            if (is_lost or event.action == "damaged") and (file := media_file(event)):
                media[archived.get(file, file)] = None
            if is_lost and event.row is not None:
                bad_rows[os.path.realpath(str(self._provenance.catalog.place(event.row).file))].append(event.row)
        self._refuse_if_taken(listing := self._folder / BAD_MEDIA)
        try:
            json_files.write_text(listing, (_CONTROL.sub(lambda c: repr(c[0])[1:-1], path) + "\n" for path in media))
        except OSError as error:
            raise TrainfeedError(f"Cannot write {str(listing)!r}: {error.strerror}.") from None
        copies = []
        for real, (file, rows, target) in self._parts.items():
            if os.path.isfile(file) or bad_rows[real]:
                try:
                    removed = self._copy(file, target, rows, bad_rows[real])
                    copies.append({"file": file, "copy": str(target), "removed": removed, "refused": None})
                except (ValueError, OSError, pyarrow.ArrowException) as error:
                    copies.append({"file": file, "copy": None, "removed": 0, "refused": str(error)})
        counts = {"media_files": len(media), "kept_rows": len(unsure), "unchecked_rows": unchecked}
        return {"bad_media": str(listing), "copies": copies, **counts}

    def _copy(self, file: str, target: Path, rows: int, bad_rows: list[int]) -> int:
        """Write one copy, and return the number of rows that it lacks."""
        if not os.path.isfile(file):
            raise ValueError("its rows cannot be traced to a local file. Name the data files themselves in the config")
        if self._from_disk:
            raise ValueError("it may have changed since the tokenized_path was made. Check without tokenized_path")
        removed = defaultdict[int, set[str]](set)
        for row in bad_rows:  # a file that was loaded twice has two ids for each row
            source, index = divmod(row, 1 << ROW_BITS)
            loaded = self._provenance.hashes.loaded_row(source, index)
            removed[(self._provenance.catalog.place(row).row or 0) - 1] |= texts_in(loaded)
        if removed and len(removed) == rows:
            raise ValueError("every row is bad. Fix the cause, or take the file out of the config")
        target.parent.mkdir(exist_ok=True)
        part = target.with_name(f".{uuid.uuid4().hex}")  # so that a kill leaves no short copy
        try:
            if removed:
                copy_without(Path(file), part, rows, removed)
            else:
                shutil.copyfile(file, part)
            self._refuse_if_taken(target)
            part.rename(target)
        finally:
            part.unlink(missing_ok=True)
        return len(removed)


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
    if unchecked := written["unchecked_rows"]:
        lines.append(f"Kept {count(unchecked, 'row')} unchecked. To clean all, check without a sample limit or mixing.")
    return lines

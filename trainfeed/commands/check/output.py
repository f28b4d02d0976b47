"""Writes what `check --out` asks for: the list of bad media, and a copy of each data file without its bad rows."""

import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow

from trainfeed.commands.check.copies import copy_without, texts_in
from trainfeed.commands.check.findings import archive_members, media_file
from trainfeed.errors import DataError, TrainfeedError
from trainfeed.rows import events
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.preprocessing.traced_map import EMPTY_MAPS
from trainfeed.rows.row_ids import ROW_BITS
from trainfeed.runtime import json_files, patching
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


def _is_bad_row(event: events.RowEvent) -> bool:
    """Return whether a row is lost through a fault of its own, which would happen again."""
    return event.action in events.NOT_TRAINED and event.fault != "passing" and event.reason in _OWN_FAULTS


def _refuse_if_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise TrainfeedError(f"{str(path)!r} exists, and check replaces no file. Give --out a new folder.")


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainfeedError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None


@contextmanager
def around_loading(folder: Path) -> Iterator[None]:
    """Refuse an unusable folder before the data loads. If a split loses every row, list the bad media and raise."""
    _refuse_if_taken(folder / BAD_MEDIA)
    with _writing_to(folder):  # it is not made yet, because it may turn out to be inside a dataset
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    with patching.holding(EMPTY_MAPS, errors := list[DataError]()):
        try:
            yield
        except TrainfeedError:
            if not errors:  # otherwise the framework has failed on the empty split
                raise
    if errors:
        from trainfeed.trainer.attachment import FrameworkSession

        session = FrameworkSession.current()
        provenance = session.framework.provenance
        archived = {file: member.name for file, member in archive_members(session, provenance.events).items()}
        listed = Output(folder, provenance, from_disk=False).list_bad_media(provenance.events, archived)
        raise DataError(
            f"{errors[0]}\nWrote {str(folder / BAD_MEDIA)!r}, which lists {count(listed, 'file')} that failed "
            "while the data was loading. No data file was copied. Fix the cause, and check again."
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
                _refuse_if_taken(folder / name)
        _refuse_if_taken(folder / BAD_MEDIA)
        with _writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def list_bad_media(self, found: Iterable[events.RowEvent], archived: Mapping[str, str]) -> int:
        """Write the list of bad media, and return its length. `archived` has the full name of each member."""
        bad = (event for event in found if _is_bad_row(event) or event.action == "damaged")
        media = dict.fromkeys(archived.get(file, file) for file in map(media_file, bad) if file)
        _refuse_if_taken(listing := self._folder / BAD_MEDIA)
        try:
            json_files.write_text(listing, (_CONTROL.sub(lambda c: repr(c[0])[1:-1], path) + "\n" for path in media))
        except OSError as error:
            raise TrainfeedError(f"Cannot write {str(listing)!r}: {error.strerror}.") from None
        return len(media)

    def write(self, found: list[events.RowEvent], archived: Mapping[str, str], unchecked: int) -> Record:
        """Write the list and the copies, and return what `--json` says of them."""
        media_files = self.list_bad_media(found, archived)
        unsure = {event.row for event in found if event.action in events.NOT_TRAINED and not _is_bad_row(event)}
        bad_rows = defaultdict[str, list[int]](list)
        for event in filter(_is_bad_row, found):
            if event.row is not None:
                bad_rows[os.path.realpath(str(self._provenance.catalog.place(event.row).file))].append(event.row)
        copies = []
        for real, (file, rows, target) in self._parts.items():
            if os.path.isfile(file) or bad_rows[real]:
                try:
                    removed = self._copy(file, target, rows, bad_rows[real])
                    copies.append({"file": file, "copy": str(target), "removed": removed, "refused": None})
                except (ValueError, OSError, pyarrow.ArrowException) as error:
                    copies.append({"file": file, "copy": None, "removed": 0, "refused": str(error)})
        counts = {"media_files": media_files, "kept_rows": len(unsure), "unchecked_rows": unchecked}
        return {"bad_media": str(self._folder / BAD_MEDIA), "copies": copies, **counts}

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
            _refuse_if_taken(target)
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

"""Groups the events of `check` by cause and by file, so that they fit a screen."""

import itertools
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import NOT_TRAINED, RowEvent
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime.console import count
from trainfeed.video.sources import fragments
from trainfeed.video.sources.archives.members import Member

_NAMED_FILES = 3
_THE_REST = "--json lists every row. --out DIR lists the bad media, and copies the data without bad rows."
_EXAMPLES_OF_TRAINED = 2  # more would hide the rows that are lost
_LABEL_OF_BYTES = re.compile(r"<((video \d+ in )?row \d+ of .*|([\d,]+ )?bytes|none)>")  # see `places.label_of`
_FAULTS = {"absent": " (not found)", "passing": " (a transient error)"}


def media_file(event: RowEvent) -> str | None:
    """Return the media file that caused an event, without its `#fragment`. Bytes in a row are no file."""
    return fragments.split(event.media)[0] if event.media and not _LABEL_OF_BYTES.match(event.media) else None


def archive_members(session: ReadingSession, events: Iterable[RowEvent]) -> dict[str, Member]:
    """Return each media file of these events that is in an archive, with its member there."""
    files = set(filter(None, map(media_file, events)))
    return {file: member for file in files if (member := session.archived.member(file))}


def _title(events: list[RowEvent], catalog: RowCatalog) -> str:
    first, rows = events[0], {event.row for event in events}
    files = Counter(catalog.place(row).file for row in rows)
    places = [f"{number:,} in {file!r}" for file, number in files.most_common(_NAMED_FILES)]
    if len(files) > _NAMED_FILES:
        places.append(f"the rest in {count(len(files) - _NAMED_FILES, 'other file')}")
    media = set(filter(None, map(media_file, events)))
    cause = first.reason + _FAULTS.get(first.fault or "", "") + (f", {count(len(media), 'file')}" if media else "")
    return f"{count(len(rows), 'row')} {first.action}: {cause}. Rows: {', '.join(places)}"


def _alike(events: list[RowEvent]) -> list[list[RowEvent]]:
    """Return the events that say the same about the same media file, with the largest group first."""
    groups = defaultdict(list)
    for event in events:
        groups[media_file(event), event.detail.replace(event.media or "", "")].append(event)
    return sorted(groups.values(), key=len, reverse=True)


def _example(alike: list[RowEvent], catalog: RowCatalog, archives: Mapping[str, str]) -> str:
    first, *others = alike
    archive = archives.get(media_file(first) or "")
    more = [f"in the archive {archive!r}"] if archive else []
    if others:
        more.append(count(len(others), "more row"))
    return f"  {first.action}: {catalog.describe(first)}" + (f" [{'; '.join(more)}]" if more else "")


def height(lines: Iterable[str]) -> int:
    """Return how many lines of the terminal these take. A finding with its paths often takes three."""
    width = shutil.get_terminal_size(fallback=(120, 40)).columns
    return sum(math.ceil(len(line) / width) for line in lines)


def describe(events: Iterable[RowEvent], catalog: RowCatalog, archives: Mapping[str, str], room: int) -> list[str]:
    """Return each cause with an example, and more examples while they fit in `room` lines. `archives` is by file."""
    by_cause = defaultdict(list)
    for event in events:
        by_cause[event.action, event.reason, event.fault if event.fault in _FAULTS else None].append(event)
    causes = sorted(by_cause.values(), key=lambda some: (some[0].action not in NOT_TRAINED, -len(some)))
    blocks, examples = [[_title(some, catalog)] for some in causes], list(map(_alike, causes))
    room -= height([_THE_REST, *itertools.chain(*blocks)])
    for turn in range(max(room, 1)):
        for block, some in zip(blocks, examples, strict=True):
            if turn < len(some) and (some[0][0].action in NOT_TRAINED or turn < _EXAMPLES_OF_TRAINED):
                line = _example(some[turn], catalog, archives)
                if not turn or height([line]) <= room:
                    block.append(line)
                    room -= height([line])
    hides_rows = any(len(block) <= len(some) for block, some in zip(blocks, causes, strict=True))
    return list(itertools.chain(*blocks, [_THE_REST] if hides_rows else []))

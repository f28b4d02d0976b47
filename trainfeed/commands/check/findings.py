"""Groups the events of `check` by cause and by file, so that they fit a screen."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from trainfeed.rows.events import NOT_TRAINED, RowEvent
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime.console import count
from trainfeed.video.sources import fragments

_NAMED_FILES = 3
_EXAMPLES_OF_TRAINED = 2  # more would hide the rows that are lost
_LABEL_OF_BYTES = re.compile(r"<.*>( |$)")  # see `places.label_of`
_FAULTS = {"absent": " (not found)", "passing": " (a transient error)"}


def media_file(event: RowEvent) -> str | None:
    """Return the media file that caused an event, without its `#fragment`. Bytes in a row are no file."""
    return fragments.split(event.media)[0] if event.media and not _LABEL_OF_BYTES.match(event.media) else None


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


def describe(events: Iterable[RowEvent], catalog: RowCatalog, archives: Mapping[str, str], room: int) -> list[str]:
    """Return a title for each cause, and as many examples as fit in `room` lines. `archives` is by media file."""
    by_cause = defaultdict(list)
    for event in events:
        by_cause[event.action, event.reason, event.fault if event.fault in _FAULTS else None].append(event)
    causes = sorted(by_cause.values(), key=lambda some: (some[0].action not in NOT_TRAINED, -len(some)))
    examples = list(map(_alike, causes))
    # Each cause gets its first example before any gets a second.
    turns = sorted(
        (turn, at)
        for at, some in enumerate(examples)
        for turn in range(min(len(some), room if causes[at][0].action in NOT_TRAINED else _EXAMPLES_OF_TRAINED))
    )
    shown = Counter(at for _, at in turns[: max(room - len(causes) - 1, 0)])
    lines = []
    for at, some in enumerate(causes):
        lines.append(_title(some, catalog))
        for first, *others in examples[at][: shown[at]]:
            archive = archives.get(media_file(first) or "")
            more = [f"in the archive {archive!r}"] * bool(archive) + [count(len(others), "more row")] * bool(others)
            lines.append(f"  {first.action}: {catalog.describe(first)}" + (f" [{'; '.join(more)}]" if more else ""))
    if shown.total() < sum(map(len, causes)):
        lines.append("--json lists every row. --out DIR lists the bad media, and copies the data without bad rows.")
    return lines

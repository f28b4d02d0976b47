"""Collects what the page says about each row, and writes it. It may replace an earlier page, but no other file."""

import functools
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainfeed.commands.show import media, selection, text
from trainfeed.commands.show.encoder import KINDS, Encoder, Reading, RowContents, Split
from trainfeed.commands.show.from_run import RowsOfRun
from trainfeed.commands.show.text import quoted
from trainfeed.commands.survey import on_each_read
from trainfeed.errors import DataError, TrainfeedError
from trainfeed.loader.fillers import Batch
from trainfeed.prefix.shared_batch import MediaTokens, SharedBatch, has_several_sequences
from trainfeed.reading import recording
from trainfeed.report import templates
from trainfeed.report.framework_terms import advice_for
from trainfeed.rows.events import HELD_OUT, LEFT_OUT, NOT_TRAINED, OVERSAMPLED, RowEvent, take_events
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import event_for_error, is_a_bad_row
from trainfeed.runtime import json_files
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record
from trainfeed.video.sources import places

_PICTURE_BYTES = 12_000_000  # in a page
_ROW_PICTURE_BYTES = 3_000_000
_MARK = b'<meta name="generator" content="trainfeed show">'
_HEAD_BYTES = 1024
_MAX_SEQUENCES = 3
_SHARING_PROCESSORS = re.compile("Qwen(2|2_5_|3)VLProcessor")
_MAX_LISTED = 8  # of a row's events, and of a lost row's turns and media
_INEXACT = "Some losses of this run are means over a batch or a block of text, and not of single rows."


@dataclass
class ShownRow:
    """One row's section of the page."""

    place: str
    why: list[str]  # why it was chosen
    verdict: str = "trained"
    is_lost: bool = False
    is_packed: bool = False  # its sequence holds other rows too
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    media: list["media.Medium"] = field(default_factory=list)
    sequences: list[text.Sequence] = field(default_factory=list)
    as_given: list[tuple[str, str]] = field(default_factory=list)  # the turns and media of a row that gives no batch


def show(encoder: Encoder, config: Path, wanted: list[selection.RowNumber] | RowsOfRun | None, out: Path) -> list[str]:
    """Write the page to `out`, and return the lines to print."""
    framework = encoder.session.framework
    catalog, remarks, video = framework.provenance.catalog, list(encoder.remarks), encoder.session.settings.video
    if video and video.sampling == "fast":
        remarks.append("With video_sampling: fast, a nearby frame that decodes faster may replace a frame, as shown.")
    if video and video.cache_dir and video.cache_format == "jpeg":
        remarks.append("With video_cache_format: jpeg, the frames are compressed as JPEG, as shown.")
    recorded: dict[int, list[Record]] = {}
    if isinstance(wanted, RowsOfRun):
        recorded = wanted.find_in(catalog)
        chosen = {row_id: [wanted.describe(entries)] for row_id, entries in recorded.items()}
        remarks.append(quoted(wanted.remark))
        if wanted.losses.inexact:
            remarks.append(_INEXACT)
    elif wanted:
        chosen = {row_id: [] for row_id in selection.ids_of(wanted, catalog)}
    elif len(chosen := selection.choose(encoder)) > selection.MAX_ROWS:
        remarks.append("The rows have more kinds of problem than fit on a page. `trainfeed check` lists them all.")
        chosen = dict(list(chosen.items())[: selection.MAX_ROWS])

    picture_bytes = min(_PICTURE_BYTES // max(len(chosen), 1), _ROW_PICTURE_BYTES)
    rows = [show_row(encoder, row_id, why, picture_bytes) for row_id, why in chosen.items()]
    for row, entries in zip(rows, recorded.values(), strict=False):
        _compare_labels(row, entries[-1])
    page = templates.render(
        "commands/show/show.html.j2",
        config=quoted(str(config)),
        framework=framework.name,
        rows=rows,
        rows_in_files=count(sum(source.rows for source in catalog.sources), "row"),
        remarks=remarks,
    )
    write_page(out, page)
    lines = [f"{_line(row)}; {row.why[0]}" if recorded else _line(row) for row in rows]
    return [*lines, f"Wrote {out}"]


def _compare_labels(shown: ShownRow, recorded: Record) -> None:
    """Add a note if the row does not have the labelled tokens that the run recorded for it."""
    counts = [sequence.with_loss for sequence in shown.sequences]
    is_comparable = len(counts) == 1 and "reward" not in recorded and not shown.is_packed
    if is_comparable and counts[0] and counts[0] != recorded["tokens"]:
        shown.notes.append(
            f"It has {count(counts[0], 'labelled token')} now, but had {recorded['tokens']:,} in the run. "
            "If the data has changed since, this may not be the row that was trained."
        )


def _line(row: ShownRow) -> str:
    tokens = f", {count(max(one.length for one in row.sequences), 'token')}" if row.sequences else ""
    return f"{row.place}: {row.verdict}{tokens}"


@contextmanager
def _explained(path: Path) -> Iterator[Path]:
    try:
        yield path.resolve()  # so that a link stays a link
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        cause = getattr(error, "strerror", None) or error
        raise TrainfeedError(f"Cannot write {str(path)!r}: {cause}. Give another --out.") from None


def check_out_path(path: Path) -> None:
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


def write_page(path: Path, page: str) -> None:
    """Write the page, after checking `path` again."""
    check_out_path(path)
    with _explained(path) as target:
        json_files.write_text(target, [page])


def show_row(encoder: Encoder, row_id: int, why: list[str], picture_bytes: int) -> ShownRow:
    """Encode and collate one row, and return its section, with pictures of at most `picture_bytes` in total."""
    provenance = encoder.session.framework.provenance
    shown = ShownRow(quoted(provenance.catalog.name(row_id)), why)
    events = _known_events(encoder, row_id)
    for split in encoder.splits:
        if len(positions := split.row_ids.positions()[split.row_ids.ids == row_id]):
            events = _fill(shown, encoder, split, int(positions[0]), row_id, picture_bytes)
            if not split.is_trained:
                shown.verdict = HELD_OUT
            elif len(positions) > 1 and row_id not in provenance.spread:
                events.append(RowEvent(row_id, "repeated", OVERSAMPLED, f"{len(positions):,} times an epoch"))
            break
    else:
        shown.verdict = LEFT_OUT

    # A video's damage can be seen twice, with a better count the second time.
    events = list({(event.action, event.reason, event.media): event for event in events}.values())
    if losing := [event for event in events if event.action in NOT_TRAINED]:
        events, shown.is_lost = losing, True
    if events:
        verdicts = dict.fromkeys(f"{event.action}: {event.reason}" for event in events)
        shown.verdict = "; ".join(verdicts if shown.is_lost else [shown.verdict, *verdicts])
    shown.notes = [quoted(f"{event.action}: {event.why}") for event in events[:_MAX_LISTED]]
    if len(events) > _MAX_LISTED:
        shown.notes.append(f"and {len(events) - _MAX_LISTED:,} more")
    return shown


def _known_events(encoder: Encoder, row_id: int) -> list[RowEvent]:
    """Return the row's events that were found while loading the data, or were stored with its tokens."""
    return [event for event in encoder.session.framework.provenance.events if event.row == row_id]


def _fill(
    shown: ShownRow, encoder: Encoder, split: Split, position: int, row_id: int, most_bytes: int
) -> list[RowEvent]:
    """Add the row's text and media to `shown`, and return its events."""
    row = split.rows[position]
    contents = encoder.contents(row)
    if others := [other for other in split.row_ids.of(position) if other != row_id]:
        shown.is_packed = True
        shown.remarks.append(f"It was stored in a pack with {count(len(others), 'other row')}. The full pack is shown.")
    read: list[Reading] = []
    with recording.record(share=True) as record, on_each_read(lambda *found: read.append(Reading.of(*found))):
        encoded = encoder.encode(split.rows[position], row_id)  # a copy of its own, which it may change
        try:
            batches = [_plain(encoder.collate(sample)) for sample in encoded.samples[:_MAX_SEQUENCES]]
        except Exception as error:
            if not is_a_bad_row(error):
                why = places.without_secrets(repr(error))
                raise DataError(f"The collator failed on {shown.place}: {why}") from error
            batches = []
            encoded.events.append(event_for_error(row_id, "skipped", error))
        events = _known_events(encoder, row_id) + encoded.events + take_events(row_id, record)
    if not batches:
        shown.as_given = _as_given(contents)
        return events
    if len(encoded.samples) > 1:
        shown.remarks.append(f"It is split into {count(len(encoded.samples), 'sample')}.")
    sequences = itertools.chain.from_iterable(text.sequences_in(batch, encoder, contents) for batch in batches)
    shown.sequences = list(itertools.islice(sequences, _MAX_SEQUENCES))
    if len(encoded.samples) > _MAX_SEQUENCES or next(sequences, None):
        shown.remarks.append(f"Only its first {_MAX_SEQUENCES} sequences are shown.")
    if computed := _computed_tokens(batches[0], encoder):
        both = sum(sequence.length for sequence in shown.sequences)
        shown.remarks.append(f"Where share_prefix is on, the model computes {computed:,} of its {both:,} tokens.")
    stamps = [stamp for sequence in shown.sequences for stamp in sequence.stamps]
    found = media.find(batches[0], encoder, contents, read, stamps)
    shown.media = media.describe(found, _limits(encoder, row, events), most_bytes)
    if len(found) > len(shown.media):
        shown.remarks.append(f"Only the first {len(shown.media)} of its {len(found):,} media are shown.")
    return events


def _computed_tokens(batch: Batch, encoder: Encoder) -> int | None:
    """Return how many tokens `share_prefix` leaves of a pair, or None where it does not apply."""
    processor: Any = encoder.processor
    if not _SHARING_PROCESSORS.fullmatch(type(processor).__name__) or encoder.session.settings.share_prefix is False:
        return None
    inputs = {name: value for name, value in batch.items() if name != "position_ids" and torch.is_tensor(value)}
    # Equal tokens and media have equal positions, so any constant will do.
    inputs["position_ids"] = torch.zeros(3, *inputs["input_ids"].shape, dtype=torch.long)
    tokens = MediaTokens(processor.image_token_id, processor.video_token_id, processor.image_processor.merge_size)
    shared = SharedBatch.find(inputs, tokens, is_flash=True) if has_several_sequences(inputs) else None
    return len(shared) if shared else None


def _limits(encoder: Encoder, row: Row, events: list[RowEvent]) -> media.Limits:
    if not any(event.action == "fitted" for event in events):
        return functools.partial(encoder.limits, row)
    setting, limit = (advice_for(encoder.session.framework.name, option) for option in ("fit_videos", "length"))
    return lambda *_: [f"Frames and size: fitted to {limit} by {setting}. The note above says how."]


def _plain(batch: Batch) -> dict[str, torch.Tensor]:
    """Return the batch with the keys that most collators use. ms-swift has other keys for KTO."""
    renamed = {name.removeprefix("completion_"): value for name, value in batch.items()}
    if "completion_input_ids" in batch and "label" in batch:
        renamed["kto_tags"] = np.ravel(batch["label"])
    return renamed


def _as_given(contents: RowContents) -> list[tuple[str, str]]:
    mappings = [turn for turn in contents.turns if isinstance(turn, Mapping)]
    turns = [(quoted(str(turn.get("role"))), quoted(str(turn.get("content")))) for turn in mappings]
    files = [(str(kind), media.name_of(given)) for kind in KINDS for given in contents.media[kind]]
    listed = turns[:_MAX_LISTED] + files[:_MAX_LISTED]
    if more := len(turns) + len(files) - len(listed):
        listed.append(("", f"and {more:,} more"))
    return listed

"""Writes the page to the file that `--out` names. It may replace an earlier page, but no other file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainfeed.commands.show import selection
from trainfeed.commands.show.encoder import Encoder
from trainfeed.commands.show.row import ShownRow, show_row
from trainfeed.commands.show.text import quoted
from trainfeed.errors import TrainfeedError
from trainfeed.report import templates
from trainfeed.runtime import json_files
from trainfeed.runtime.console import count
from trainfeed.settings import VideoSettings

_PICTURE_BYTES = 12_000_000  # in a page
_ROW_PICTURE_BYTES = 3_000_000
_MARK = b'<meta name="generator" content="trainfeed show">'
_HEAD_BYTES = 1024


def show(encoder: Encoder, config: Path, wanted: list[selection.RowNumber] | None, out: Path) -> list[str]:
    """Write the page to `out`, and return the lines to print."""
    framework = encoder.session.framework
    catalog, remarks = framework.provenance.catalog, encoder.remarks + _shortcuts(encoder.session.settings.video)
    chosen = selection.choose(encoder) if wanted is None else {row: [] for row in selection.ids_of(wanted, catalog)}
    if len(chosen) > selection.MAX_ROWS:
        remarks.append("The rows have more kinds of problem than fit on a page. `trainfeed check` lists them all.")
        chosen = dict(list(chosen.items())[: selection.MAX_ROWS])

    picture_bytes = min(_PICTURE_BYTES // max(len(chosen), 1), _ROW_PICTURE_BYTES)
    rows = [show_row(encoder, row_id, why, picture_bytes) for row_id, why in chosen.items()]
    page = templates.render(
        "commands/show/show.html.j2",
        config=quoted(str(config)),
        framework=framework.name,
        rows=rows,
        rows_in_files=count(sum(source.rows for source in catalog.sources), "row"),
        remarks=remarks,
    )
    write_page(out, page)
    return [*map(_line, rows), f"Wrote {out}"]


def _shortcuts(video: VideoSettings | None) -> list[str]:
    """Return a remark for each trainfeed setting that changes what the model gets."""
    remarks = []
    if video and video.sampling == "fast":
        remarks.append("With video_sampling: fast, a nearby frame that decodes faster may replace a frame, as shown.")
    if video and video.cache_dir and video.cache_format == "jpeg":
        remarks.append("With video_cache_format: jpeg, the frames are compressed as JPEG, as shown.")
    return remarks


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

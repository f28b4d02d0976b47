"""Chooses the rows, and writes the page."""

from pathlib import Path

from trainfeed.commands.show import choosing, destination, request, wording
from trainfeed.commands.show.encoder import Encoder
from trainfeed.commands.show.row import ShownRow, show_row
from trainfeed.report import templates
from trainfeed.runtime.console import count
from trainfeed.settings import VideoSettings

_PICTURE_BYTES = 12_000_000  # in a page
_ROW_PICTURE_BYTES = 3_000_000


def show(encoder: Encoder, config: Path, wanted: list[request.Wanted] | None, out: Path) -> list[str]:
    """Write the page to `out`, and return the lines to print."""
    framework = encoder.session.framework
    catalog, remarks = framework.provenance.catalog, encoder.remarks + _shortcuts(encoder.session.settings.video)
    chosen = choosing.choose(encoder) if wanted is None else {row: [] for row in request.ids_of(wanted, catalog)}
    if len(chosen) > request.MAX_ROWS:
        remarks.append("The rows have more kinds of problem than fit on a page. `trainfeed check` lists them all.")
        chosen = dict(list(chosen.items())[: request.MAX_ROWS])

    picture_bytes = min(_PICTURE_BYTES // max(len(chosen), 1), _ROW_PICTURE_BYTES)
    rows = [show_row(encoder, row_id, why, picture_bytes) for row_id, why in chosen.items()]
    page = templates.render(
        "commands/show/show.html.j2",
        config=wording.quoted(str(config)),
        framework=framework.name,
        rows=rows,
        rows_in_files=count(sum(source.rows for source in catalog.sources), "row"),
        remarks=remarks,
    )
    destination.write(out, page)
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

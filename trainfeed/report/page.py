"""Makes report.html, which shows a run's summary as one page with inline charts."""

import time
from pathlib import Path

from trainfeed.report import charts, status, templates
from trainfeed.report.records import Summary
from trainfeed.runtime import json_files

PAGE = "report.html"


def render(summary: Summary) -> str:
    """Return the page's HTML."""
    return templates.render(
        "report/report.html.j2",
        run=summary,
        standing=status.describe(summary),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(summary["standing"]["written"])),
        top=charts.step_top(summary),
        loss=charts.loss(summary),
        rate=charts.token_rate(summary),
        resources=charts.resources(summary),
    )


def write(folder: Path, summary: Summary) -> None:
    """Write summary.json and report.html into the folder."""
    json_files.write(folder / "summary.json", dict(summary))
    json_files.write_text(folder / PAGE, [render(summary)])

"""Keeps a run's summary and page up to date while it trains."""

from pathlib import Path

from trainfeed.monitor.facts import RunFile
from trainfeed.report import page, summary
from trainfeed.report.digest import Digest
from trainfeed.runtime import console

_SHOWN_FINDINGS = 3


class Reporter:
    def __init__(self, folder: Path, is_timing: bool) -> None:
        self._folder, self._is_timing = folder, is_timing
        self._digest = Digest(folder)

    @console.never_fatal
    def write(self, run: RunFile, title: str | None) -> None:
        """With a title, the verdict is printed too."""
        written = summary.summarize(run, self._digest.update())
        page.write(self._folder, written)
        if title is None:
            return
        verdict, *details = summary.describe(written, _SHOWN_FINDINGS)
        lines = [f"{title}: {verdict}", *details] if self._is_timing else []
        console.say(*lines, f"Report: {str(self._folder / page.PAGE)!r}")

"""Makes report.html, which shows a run's summary as one page with inline charts, and updates it during the run."""

import time
from pathlib import Path

from trainfeed.report import charts, console_text, summary, templates
from trainfeed.report.digest import Digest
from trainfeed.report.rules.hardware import MEMORY_GROWTH
from trainfeed.report.summary import Summary
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Record

PAGE = "report.html"
EVERY_S = 30.0
_TIMES_ITS_COST = 200  # so that slow storage gets fewer updates, and not slower steps
_WARNS_EVERY_S = 1800
_SHOWN_FINDINGS = 3


def render(summary: Summary) -> str:
    """Return the page's HTML."""
    return templates.render(
        "report/report.html.j2",
        run=summary,
        standing=console_text.describe_status(summary),
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(summary["standing"]["written"])),
        loss_chart=charts.loss_chart(summary),
        dataset_chart=charts.dataset_chart(summary),
        short_names=charts.short_names(summary),
        step_charts=charts.step_charts(summary),
        resource_charts=charts.resource_charts(summary),
    )


def write(folder: Path, summary: Summary) -> None:
    """Write summary.json and report.html into the folder."""
    json_files.write(folder / "summary.json", summary)
    json_files.write_text(folder / PAGE, [render(summary)])


class Reporter:
    """Updates a running job's report. An update reads only the logs' new lines, and the page has a bounded size."""

    def __init__(self, folder: Path, is_timing: bool) -> None:
        self._folder, self._is_timing = folder, is_timing
        self._digest = Digest(folder)
        self._due = self._may_warn = 0.0

    @property
    def place(self) -> str:
        """Return the console line that says where the report is."""
        return f"Report: {str(self._folder / PAGE)!r}"

    def update_if_due(self, run: Record) -> None:
        """Update the report if an update is due. Call it between steps."""
        if time.monotonic() >= self._due:
            self.write(run)

    @console.never_fatal
    def write(self, run: Record) -> None:
        """Update the report now, and warn if memory is running out."""
        written = self._update(run)
        leak = next((finding for finding in written["findings"] if finding["cause"] == MEMORY_GROWTH), None)
        if leak and time.monotonic() >= self._may_warn:
            self._may_warn = time.monotonic() + _WARNS_EVERY_S
            console.say(*console_text.describe_finding(leak, "Warning:"))

    @console.never_fatal
    def print_early_verdict(self, run: Record, steps: int) -> None:
        """Update the report, and print a first verdict and the time left."""
        written = self._update(run)
        left_s = written["standing"]["left_s"]
        if self._is_timing:
            left = f" About {console.seconds(left_s)} left." if left_s else ""
            advice = " The report says what to change." if written["findings"] else ""
            console.say(f"After {steps} steps: {written['verdict']['text']}{left}{advice}")

    @console.never_fatal
    def print_summary(self, run: Record, open_epoch: list[str]) -> None:
        """Update the report, and print the final summary. `open_epoch` describes an epoch not yet in the ledger."""
        written = self._update(run)
        lines = []
        if self._is_timing:
            verdict, *details = console_text.describe(written, _SHOWN_FINDINGS)
            lines = [f"Verdict: {verdict}", *details]
        title = console_text.describe_status(written).capitalize()
        lines += [*console_text.of_rows(written), *open_epoch, *console_text.of_spikes(written)]
        console.block(title, [*lines, self.place])

    def _update(self, run: Record) -> summary.Summary:
        self._due = time.monotonic() + EVERY_S  # also if this fails
        written = summary.summarize(run, self._digest.update(run["status"] == "running"))
        started = time.monotonic()
        write(self._folder, written)
        self._due = max(self._due, started + _TIMES_ITS_COST * (time.monotonic() - started))
        return written

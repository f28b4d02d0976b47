"""Makes report.html, which shows a run's summary as one page with inline charts, and updates it during the run.

Each chart is drawn in a box of 100 by 100, with y running down.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainfeed.report import console_text, summary, templates
from trainfeed.report.digest import Digest
from trainfeed.report.rules.hardware import MEMORY_GROWTH
from trainfeed.report.summary import Summary
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Record

PAGE = "report.html"
_RESOURCES = {
    "gpu_use": ("GPU use", "%"),
    "gpu_memory_gib": ("GPU memory", "GiB"),
    "gpu_power_w": ("GPU power", "W"),
    "cpu_idle": ("CPU idle", "%"),
    "iowait": ("CPU iowait", "%"),
    "core_wait": ("Waiting for a core", "%"),
    "cpu_other_jobs": ("CPU of other jobs", "%"),
    "memory_free_gib": ("Free memory", "GiB"),
    "swap_gib": ("Swap used", "GiB"),
    "disk_read_mb_s": ("Disk reads", "MB/s"),
}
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
        top=_step_top(summary),
        loss=_loss_chart(summary),
        rate=_rate_chart(summary),
        resources=_resource_charts(summary),
    )


def write(folder: Path, summary: Summary) -> None:
    """Write summary.json and report.html into the folder."""
    json_files.write(folder / "summary.json", summary)
    json_files.write_text(folder / PAGE, [render(summary)])


@dataclass(frozen=True)
class ChartBox:
    """The values at a chart's edges."""

    left: float
    right: float
    bottom: float
    top: float

    def x(self, value: float) -> float:
        """Return the horizontal position of a value."""
        if self.right == self.left:
            return 50
        return round(100 * (value - self.left) / (self.right - self.left), 2)

    def path(self, points: Iterable[tuple[float, float]]) -> str:
        """Return the points in SVG's format. A single point is given twice, so that it is drawn as a dot."""
        places = [f"{self.x(x)},{100 * (self.top - y) / (self.top - self.bottom):.2f}" for x, y in points]
        return " ".join(places * 2 if len(places) == 1 else places)


def _axis_top(peak: float) -> float:
    """Return the smallest round number that is at least `peak`."""
    if peak <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(peak))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * unit >= peak * (1 - 1e-9))


def _wall_s(step: dict[str, float]) -> float:
    return step["data_wait_s"] + step["compute_s"] + step["other_s"]


def _step_top(summary: Summary) -> float:
    """Return the seconds at the top of the step time chart."""
    walls = [_wall_s(step) for step in summary["series"]["steps"]]
    # The first step pays for workers and kernels, and would flatten the others.
    return _axis_top(max(walls[1:] or walls, default=0))


def _rate_chart(summary: Summary) -> Record | None:
    """Return the chart of tokens per second, or None if no tokens were counted."""
    rates = [(step["step"], step["tokens"] / _wall_s(step)) for step in summary["series"]["steps"] if _wall_s(step) > 0]
    if not any(rate for _, rate in rates):
        return None
    box = ChartBox(rates[0][0], rates[-1][0], 0, _axis_top(max(rate for _, rate in rates)))
    return {"box": box, "path": box.path(rates)}


def _loss_chart(summary: Summary) -> Record | None:
    """Return the loss chart, or None if no finite loss was logged."""
    series = summary["series"]
    training, evaluations = series["loss"], {"": series["eval_loss"], **series["eval_sets"]}
    points = [point for curve in (training, *evaluations.values()) for point in curve]
    if not points:
        return None
    last = max(summary["totals"]["last_step"] or 0, *(point["step"] for point in points))
    last = max(last, *summary["marks"]["epoch_ends"]["steps"], 1)
    low, peak = min(point["low"] for point in points), max(point["peak"] for point in points)
    margin = (peak - low) / 20 or abs(peak) / 20 or 1
    box = ChartBox(0, last, max(low - margin, 0) if low >= 0 else low - margin, peak + margin)
    # A polygon, from the lowest to the highest loss behind each point.
    outline = [(point["step"], point["peak"]) for point in training]
    outline += [(point["step"], point["low"]) for point in reversed(training)]

    def path(curve: list[dict[str, float]]) -> str:
        return box.path((point["step"], point["loss"]) for point in curve)

    curves = [
        {"set_name": name, "path": path(curve), "is_one_point": len(curve) == 1}  # an only set has no name
        for name, curve in evaluations.items()
        if curve
    ]
    return {"box": box, "path": path(training), "spread": box.path(outline), "evaluations": curves}


def _resource_charts(summary: Summary) -> list[Record]:
    """Return a chart for each resource that was sampled."""
    points, charts = summary["series"]["resources"], []
    for name, (title, unit) in _RESOURCES.items():
        if name in summary["resources"]:
            top = 100 if unit == "%" else _axis_top(summary["resources"][name]["peak"])
            readings = [(at, point[name]) for at, point in enumerate(points) if name in point]
            path = ChartBox(0, len(points) - 1, 0, top).path(readings)
            charts.append({"name": name, "title": title, "unit": unit, "top": top, "path": path})
    return charts


class Reporter:
    """Updates the report of a running job. Each update reads only new lines, and writes a page of bounded size."""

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
        console.block(title, [*lines, *console_text.of_rows(written), *open_epoch, self.place])

    def _update(self, run: Record) -> summary.Summary:
        self._due = time.monotonic() + EVERY_S  # also if this fails
        written = summary.summarize(run, self._digest.update())
        started = time.monotonic()
        write(self._folder, written)
        self._due = max(self._due, started + _TIMES_ITS_COST * (time.monotonic() - started))
        return written

"""Makes report.html, which shows a run's summary as one page with inline charts.

Each chart is drawn in a box of 100 by 100, with y running down.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainfeed.report import console_text, templates
from trainfeed.report.summary import Summary
from trainfeed.runtime import json_files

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


@dataclass
class ResourceChart:
    """The chart of one resource over time."""

    name: str
    title: str
    unit: str
    top: float
    path: str


@dataclass
class EvaluationCurve:
    """The loss curve of one evaluation set."""

    set_name: str  # empty where there is only one set
    path: str
    is_one_point: bool


@dataclass
class LossChart:
    """The chart of the training and evaluation losses."""

    box: ChartBox
    path: str
    spread: str  # a polygon, from the lowest to the highest loss behind each point
    evaluations: list[EvaluationCurve]


@dataclass
class RateChart:
    """The chart of tokens per second."""

    box: ChartBox
    path: str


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


def _rate_chart(summary: Summary) -> RateChart | None:
    """Return the chart of tokens per second, or None if no tokens were counted."""
    rates = [(step["step"], step["tokens"] / _wall_s(step)) for step in summary["series"]["steps"] if _wall_s(step) > 0]
    if not any(rate for _, rate in rates):
        return None
    box = ChartBox(rates[0][0], rates[-1][0], 0, _axis_top(max(rate for _, rate in rates)))
    return RateChart(box, box.path(rates))


def _loss_chart(summary: Summary) -> LossChart | None:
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
    outline = [(point["step"], point["peak"]) for point in training]
    outline += [(point["step"], point["low"]) for point in reversed(training)]

    def path(curve: list[dict[str, float]]) -> str:
        return box.path((point["step"], point["loss"]) for point in curve)

    curves = [EvaluationCurve(name, path(curve), len(curve) == 1) for name, curve in evaluations.items() if curve]
    return LossChart(box, path(training), box.path(outline), curves)


def _resource_charts(summary: Summary) -> list[ResourceChart]:
    """Return a chart for each resource that was sampled."""
    points, charts = summary["series"]["resources"], []
    for name, (title, unit) in _RESOURCES.items():
        if name in summary["resources"]:
            top = 100 if unit == "%" else _axis_top(summary["resources"][name]["peak"])
            readings = [(at, point[name]) for at, point in enumerate(points) if name in point]
            charts.append(ResourceChart(name, title, unit, top, ChartBox(0, len(points) - 1, 0, top).path(readings)))
    return charts

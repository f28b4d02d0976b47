"""report.html: a summary as one page, with its charts drawn inline."""

import math
from dataclasses import dataclass
from pathlib import Path

from trainfeed.report import templates
from trainfeed.report.records import Summary
from trainfeed.runtime import json_files

PAGE = "report.html"
_RESOURCES = {
    "gpu_use": ("GPU use", "%"),
    "gpu_memory_gib": ("GPU memory", "GiB"),
    "gpu_power_w": ("GPU power", "W"),
    "cpu_idle": ("CPU idle", "%"),
    "iowait": ("CPU iowait", "%"),
    "memory_free_gib": ("Free memory", "GiB"),
    "swap_gib": ("Swap used", "GiB"),
    "disk_read_mb_s": ("Disk reads", "MB/s"),
}


@dataclass
class _LineChart:
    title: str
    unit: str
    top: float
    path: str  # its points, in a box of 100 by 100
    mean: float
    peak: float


def _axis_top(peak: float) -> float:
    """The next round number."""
    if peak <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(peak))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * unit >= peak * (1 - 1e-9))


def _lines(summary: Summary) -> list[_LineChart]:
    """One small chart for each resource that was sampled."""
    points, charts = summary["series"]["resources"], []
    for name, (title, unit) in _RESOURCES.items():
        resource = summary["resources"].get(name)
        if resource is None:
            continue
        top = 100 if unit == "%" else _axis_top(resource["peak"])
        path = [
            f"{100 * at / max(len(points) - 1, 1):.1f},{100 - 100 * point[name] / top:.1f}"
            for at, point in enumerate(points)
            if name in point
        ]
        charts.append(_LineChart(title, unit, top, " ".join(path), resource["mean"], resource["peak"]))
    return charts


def render(summary: Summary) -> str:
    walls = [step["data_wait_s"] + step["compute_s"] + step["other_s"] for step in summary["series"]["steps"]]
    # The first step pays for workers and kernels, and would flatten the others.
    top = _axis_top(max(walls[1:] or walls, default=0))
    return templates.render("report/report.html.j2", run=summary, top=top, lines=_lines(summary))


def write(folder: Path, summary: Summary) -> None:
    json_files.write(folder / "summary.json", dict(summary))
    json_files.write_text(folder / PAGE, [render(summary)])

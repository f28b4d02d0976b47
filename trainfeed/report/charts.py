"""Lays out the report's charts. Each is drawn in a box of 100 by 100, with y running down."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from trainfeed.report.summary import Summary
from trainfeed.runtime import console

Point = tuple[float, float]
COLORS = ("#2f6fd0", "#e0711a", "#a24fd0", "#12a3a8", "#d9499a", "#9a8a12", "#8a5a3c", "#5b8a3c")
STEP_PARTS = {
    "data_wait_s": ("Data wait", "var(--wait)"),
    "compute_s": ("Compute", "var(--compute)"),
    "other_s": ("Other", "var(--other)"),
}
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
_MOST_COLUMNS = 120


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass
class Curve:
    """One line of a chart, or one layer of its bars."""

    name: str
    points: list[Point]
    color: str = COLORS[0]
    is_dashed: bool = False


@dataclass
class Chart:
    """Curves with the values at the edges of their box, and the labels of both axes."""

    curves: list[Curve]
    y_label: str
    bottom: float
    top: float
    x_label: str = "step"
    format: Callable[[float], str] = _number
    has_bars: bool = False
    left: float = math.inf  # these two are widened to hold every point
    right: float = -math.inf
    band: list[Point] = field(default_factory=list)  # a polygon around the first curve

    def __post_init__(self) -> None:
        self._xs = sorted({x for curve in self.curves for x, _ in curve.points})
        self.left, self.right = min(self.left, self._xs[0]), max(self.right, self._xs[-1])
        if self.has_bars or self.left == self.right:  # each bar needs room on both sides
            room = (self.right - self.left) / max(len(self._xs) - 1, 1) / 2 or 0.5
            self.left, self.right = self.left - room, self.right + room

    def x(self, value: float) -> float:
        """Return the horizontal position of a value."""
        return round(100 * (value - self.left) / (self.right - self.left), 2)

    def y(self, value: float) -> float:
        """Return the vertical position of a value."""
        return round(100 * (self.top - value) / (self.top - self.bottom), 2)

    def path(self, points: Iterable[Point]) -> str:
        """Return the points in SVG's format. A single point is given twice, so that it is drawn as a dot."""
        places = [f"{self.x(x)},{self.y(y)}" for x, y in points]
        return " ".join(places * 2 if len(places) == 1 else places)

    def bars(self, number: int) -> str:
        """Return the SVG path of one curve's bars, which stand on those of the curves before it."""
        width, layers = 84 / len(self._xs), zip(*(curve.points for curve in self.curves[: number + 1]), strict=True)
        edges = [(stack[0][0], sum(y for _, y in stack[:-1]), sum(y for _, y in stack)) for stack in layers]
        shape = "M{:.2f},{}V{}h{:.2f}V{}z".format
        return "".join(shape(self.x(x) - width / 2, self.y(a), self.y(b), width, self.y(a)) for x, a, b in edges)

    def x_ticks(self) -> list[float]:
        """Return the values to label on the horizontal axis."""
        return _ticks(self.left, self.right, least_gap=1)

    def y_ticks(self) -> list[float]:
        """Return the values to label on the vertical axis."""
        return _ticks(self.bottom, self.top)

    def columns(self) -> list[tuple[float, str]]:
        """Return the width of each column that can be pointed at, and the text that gives the values in it."""
        xs = self._xs[:: math.ceil(len(self._xs) / _MOST_COLUMNS)]
        borders, lines = [(a + b) / 2 for a, b in itertools.pairwise(xs)], [[f"{self.x_label} {x:,.0f}"] for x in xs]
        for curve in self.curves:
            in_columns = {bisect.bisect(borders, x): (x, y) for x, y in curve.points}
            for at, (x, y) in in_columns.items():
                place = "" if round(x) == round(xs[at]) else f" (at {x:,.0f})"
                lines[at].append(f"{curve.name}: {self.format(y)}{place}")
        edges = itertools.pairwise([0, *map(self.x, borders), 100])
        return [(round(b - a, 2), "\n".join(text)) for (a, b), text in zip(edges, lines, strict=True)]


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Return two to five round numbers between two values."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = max(next(step * unit for step in (1, 2, 5, 10) if step * unit >= (high - low) / 4.5), least_gap)
    return [number * gap for number in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def _around(values: list[float]) -> tuple[float, float]:
    """Return a bottom and a top that leave a margin around the values."""
    low, peak = min(values), max(values)
    margin = (peak - low) / 20 or abs(peak) / 20 or 1
    return max(low - margin, 0) if low >= 0 else low - margin, peak + margin


def _above(values: Iterable[float]) -> float:
    return 1.05 * max(0, *values) or 1.0


def loss_chart(summary: Summary) -> Chart | None:
    """Return the chart of the losses that the framework logged, or None if none is finite."""
    series = summary["series"]
    named = {"Training": series["loss"], "Evaluation": series["eval_loss"]}
    named.update({f"Evaluation on {console.plain(name)}": points for name, points in series["eval_sets"].items()})
    curves: list[Curve] = []
    for name, points in named.items():
        turn, at = divmod(len(curves) - bool(series["loss"]), len(COLORS) - 1)
        style = (COLORS[0], False) if name == "Training" else (COLORS[1 + at], turn > 0)
        curves += [Curve(name, [(point["step"], point["loss"]) for point in points], *style)] if points else []
    if not curves:
        return None
    edges = _around([point[name] for points in named.values() for point in points for name in ("low", "peak")])
    last = max(summary["totals"]["last_step"] or 1, *summary["marks"]["epoch_ends"]["steps"], 1)
    band = [(point["step"], point["peak"]) for point in series["loss"]]
    band += [(point["step"], point["low"]) for point in reversed(series["loss"])]
    return Chart(curves, "loss", *edges, left=0, right=last, band=band)


def short_names(summary: Summary) -> dict[str, str]:
    """Return the file name of each data set, by its path, if no other data set has that name."""
    names = {one["file"]: PurePath(one["file"]).name for one in summary["datasets"] if one["file"]}
    uses = Counter(names.values())
    return {path: name for path, name in names.items() if name and uses[name] == 1}


def dataset_chart(summary: Summary) -> Chart | None:
    """Return the chart of the largest data sets, or None if it would repeat the run's own loss."""
    measure, datasets = (summary["row_losses"] or {}).get("measure"), summary["datasets"]
    shown = [one for one in datasets[: 2 * len(COLORS)] if one["curve"]]
    if not shown or (len(datasets) == 1 and measure == "loss"):
        return None
    names, curves = short_names(summary), []
    for at, dataset in enumerate(shown):
        name = names.get(dataset["file"], dataset["file"] or "a stream")
        points = [(point["step"], point[measure]) for point in dataset["curve"]]
        curves.append(Curve(console.plain(name), points, COLORS[at % len(COLORS)], is_dashed=at >= len(COLORS)))
    return Chart(curves, str(measure), *_around([y for curve in curves for _, y in curve.points]), left=0)


def step_charts(summary: Summary) -> dict[str, Chart]:
    """Return the charts of step time and of tokens per second, by their titles, as far as they were measured."""
    steps, charts = summary["series"]["steps"], {}
    walls = [sum(step[name] for name in STEP_PARTS) for step in steps]
    if steps:
        layers = [
            Curve(label, [(step["step"], max(step[name], 0)) for step in steps], color)
            for name, (label, color) in STEP_PARTS.items()
        ]
        top = _above(walls[1:] or walls)  # the first step pays for workers and kernels, and would flatten the others
        charts["Step time"] = Chart(layers, "time of a step", 0, top, format=console.seconds, has_bars=True)
    rates = [(step["step"], step["tokens"] / wall) for step, wall in zip(steps, walls, strict=True) if wall > 0]
    if any(rate for _, rate in rates):
        top = _above(rate for _, rate in rates)
        charts["Tokens per second"] = Chart([Curve("Tokens per second", rates)], "tokens/s", 0, top)
    return charts


def resource_charts(summary: Summary) -> dict[str, Chart]:
    """Return a chart for each resource that was sampled. The samples of one step share a point."""
    charts = {}
    for name, (title, unit) in _RESOURCES.items():
        readings = ((round(point["step"]), point[name]) for point in summary["series"]["resources"] if name in point)
        by_step = {step: [y for _, y in group] for step, group in itertools.groupby(readings, lambda point: point[0])}
        if points := sorted((float(step), sum(values) / len(values)) for step, values in by_step.items()):
            top = 100 if unit == "%" else _above([summary["resources"][name]["peak"]])
            charts[name] = Chart([Curve(title, points)], unit, 0, top, format=f"{{:.3g}} {unit}".format)
    return charts

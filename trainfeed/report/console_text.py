"""Formats a run's summary as lines for the console."""

from trainfeed.monitor.step_line import ROLLOUT_PARTS
from trainfeed.report.records import Summary
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.json_files import Record

_ROLLOUT = dict(zip(ROLLOUT_PARTS, ("reading", "generating", "on rewards", "preparing", "updating"), strict=True))


def describe(summary: Summary, most: int | None = None) -> list[str]:
    """Return the lines for the verdict, a mean step, and up to `most` findings."""
    lines, step, findings = [summary["verdict"]["text"]], summary["mean_step"], summary["findings"]
    if step["wall_s"]:
        parts = f"{seconds(step['data_wait_s'])} waiting for data, {seconds(step['compute_s'])} computing"
        if "update_s" in step:
            parts = ", ".join(f"{seconds(step[name])} {words}" for name, words in _ROLLOUT.items())
        lines.append(f"A step takes {seconds(step['wall_s'])}: {parts}, {seconds(step['other_s'])} other.")
    for number, finding in enumerate(findings[:most], 1):
        lines += describe_finding(finding, f"{number}.")
    if most is not None and len(findings) > most:
        lines.append(f"The report has {count(len(findings) - most, 'more finding')}.")
    return lines


def describe_finding(finding: Record, label: str) -> list[str]:
    """Return the lines for one finding: its title, evidence and advice."""
    title = f"{label} {finding['title']}"
    if finding["cost_s"]:
        about = "about " if finding["estimated"] else ""
        title += f" ({about}{seconds(finding['cost_s'])})"
    return [title, *(f"     {text}" for text in finding["evidence"]), *(f"  -> {text}" for text in finding["advice"])]


def of_rows(summary: Summary) -> list[str]:
    """Return the row totals of all logged epochs, and of the latest pass over each other split."""
    epochs, lines = summary["epochs"], []
    if epochs["count"]:
        totals = ", ".join(f"{rows:,} {name}" for name, rows in epochs["totals"].items() if name != "fillers")
        lines.append(f"Rows in {count(epochs['count'], 'epoch')}: {totals}.")
    for split, latest in summary["splits"].items():
        totals = ", ".join(f"{rows:,} {name}" for name, rows in latest["rows"].items() if rows or name != "fitted")
        when = f" at step {latest['step']:,}" if latest["step"] else ""
        lines.append(f"Rows in {split}{when}: {totals}.")
    return lines

"""Formats a run's summary, or a comparison of two runs, as lines for the console."""

from trainfeed.monitor.step_line import ROLLOUT_PARTS
from trainfeed.report.rules.evidence import group_of
from trainfeed.report.summary import STEP_PARTS, Summary
from trainfeed.rows.data_files import RowLocation
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.json_files import Record

_ROLLOUT = dict(zip(ROLLOUT_PARTS, ("reading", "generating", "on rewards", "preparing", "updating"), strict=True))
_COMPARED = ("settings", "options", "loader", "machine", "versions")
_ALWAYS_DIFFERENT = ("output_dir", "logging_dir", "run_name", "tensorboard_dir")
_CORES = {"core_wait": "the training loop waits for a core", "cpu_other_jobs": "used by other jobs"}


def describe_status(summary: Summary) -> str:
    """Return the status as text, such as "running, at step 40 of 100, with about 12 min left"."""
    text, left_s = summary["standing"]["state"], summary["standing"]["left_s"]
    step, total = summary["totals"]["last_step"], summary.get("plan", {}).get("total_steps")
    if step:
        text += f", at step {step:,} of {total:,}" if total else f", at step {step:,}"
    return f"{text}, with about {seconds(left_s)} left" if left_s else text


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
    """Return the row totals of all logged epochs, and of the latest evaluation of each other split."""
    epochs, lines = summary["epochs"], []
    if epochs["count"]:
        totals = ", ".join(f"{rows:,} {name}" for name, rows in epochs["totals"].items() if name != "fillers")
        lines.append(f"Rows in {count(epochs['count'], 'epoch')}: {totals}.")
    for split, latest in summary["splits"].items():
        totals = ", ".join(f"{rows:,} {name}" for name, rows in latest["rows"].items() if rows or name != "fitted")
        when = f" at step {latest['step']:,}" if latest["step"] else ""
        lines.append(f"Rows in {split}{when}: {totals}.")
    return lines


def of_spikes(summary: Summary) -> list[str]:
    """Return a line that names the largest spike and its first row, if the run has a spike."""
    if not (spikes := summary["spikes"]):
        return []
    step, first = spikes[0]["step"], spikes[0]["rows"][0]
    which = f"A spike at step {step:,}" if len(spikes) == 1 else f"The largest spike is at step {step:,}"
    return [f"{which}. The row that adds most to its loss is {RowLocation(first['file'], first['row'])}."]


def compare(first: Summary, second: Summary) -> list[str]:
    """Return the lines that say which settings differ between two runs, and how each part of the step changed."""
    settings = _changed_settings(first, second) or ["  none"]
    parts = _changed_step_parts(first, second) or ["  not measured"]
    return ["Settings that differ", *settings, "Mean step time", *parts, *_cores(first, second)]


def _changed_settings(first: Summary, second: Summary) -> list[str]:
    """Return a line for each setting, option, version and machine fact that differs."""
    lines = []
    for group in _COMPARED:
        before, after = group_of(first, group), group_of(second, group)
        for name in {**before, **after}:
            if before.get(name) != after.get(name) and name not in _ALWAYS_DIFFERENT:
                label = name if group in ("settings", "options") else f"{name} ({group})"
                lines.append(f"  {label}: {before.get(name)} -> {after.get(name)}")
    return lines


def _changed_step_parts(first: Summary, second: Summary) -> list[str]:
    """Return a line for each part of a mean step, with its time in each run."""
    lines = []
    for name in STEP_PARTS:
        before, after = first["mean_step"][name], second["mean_step"][name]
        if not before and not after:
            continue
        label = "whole step" if name == "wall_s" else name.removesuffix("_s").replace("_", " ")
        change = ("+" if after >= before else "-") + seconds(abs(after - before))
        if before:
            change += f" ({after / before - 1:+.0%})"
        lines.append(f"  {label:12}{seconds(before):>9} -> {seconds(after):>9}  {change}")
    return lines


def _cores(first: Summary, second: Summary) -> list[str]:
    """Return the lines that show whether the two runs had their cores to themselves."""
    lines = []
    for name, label in _CORES.items():
        if name in first["resources"] and name in second["resources"]:
            before, after = (run["resources"][name]["mean"] for run in (first, second))
            lines.append(f"  {label}: {before:.0f}% -> {after:.0f}%")
    for which, run in (("first", first), ("second", second)):
        if any(finding["cause"] == "other_jobs" for finding in run["findings"]):
            lines.append(f"  Other jobs slowed the {which} run, so the times do not show what the settings did.")
    return ["CPU cores", *lines] if lines else []

"""Compares two runs: which settings differ, and how each part of the step changed."""

from typing import NamedTuple

from trainfeed.report.records import Summary
from trainfeed.report.rules.evidence import group_of
from trainfeed.report.summary import STEP_PARTS
from trainfeed.runtime.console import seconds

_GROUPS = ("settings", "options", "loader", "machine", "versions")
_ALWAYS_DIFFERENT = ("output_dir", "logging_dir", "run_name", "tensorboard_dir")
_CORES = {"core_wait": "the loop waits for a core", "cpu_other_jobs": "held by other jobs"}


class SettingDifference(NamedTuple):
    """A setting, and its value in each run."""

    name: str
    before: str
    after: str


class PartChange(NamedTuple):
    """A part of the step, and its mean time in each run."""

    label: str
    before: str
    after: str
    change: str


def differences(first: Summary, second: Summary) -> list[SettingDifference]:
    """Return the settings, options, versions and machine facts that differ between two runs."""
    found = []
    for group in _GROUPS:
        before, after = group_of(first, group), group_of(second, group)
        for name in {**before, **after}:
            if before.get(name) == after.get(name) or name in _ALWAYS_DIFFERENT:
                continue
            label = name if group in ("settings", "options") else f"{name} ({group})"
            found.append(SettingDifference(label, str(before.get(name)), str(after.get(name))))
    return found


def step_parts(first: Summary, second: Summary) -> list[PartChange]:
    """Return the change in each part of a mean step."""
    parts = []
    for name in STEP_PARTS:
        before, after = first["mean_step"][name], second["mean_step"][name]
        if not before and not after:
            continue
        label = "whole step" if name == "wall_s" else name.removesuffix("_s").replace("_", " ")
        sign = "+" if after >= before else "-"
        change = sign + seconds(abs(after - before))
        if before:
            change += f" ({after / before - 1:+.0%})"
        parts.append(PartChange(label, seconds(before), seconds(after), change))
    return parts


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


def describe(first: Summary, second: Summary) -> list[str]:
    """Return the comparison as lines for the console."""
    changed = [f"  {name}: {before} -> {after}" for name, before, after in differences(first, second)]
    parts = [
        f"  {label:12}{before:>9} -> {after:>9}  {change}" for label, before, after, change in step_parts(first, second)
    ]
    return [
        "Settings that differ",
        *(changed or ["  none"]),
        "Mean step time",
        *(parts or ["  not measured"]),
        *_cores(first, second),
    ]

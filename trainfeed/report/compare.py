"""Two runs side by side: which settings differ, and what that did to each part of the step."""

from trainfeed.report.summary import STEP_PARTS
from trainfeed.runtime.console import seconds
from trainfeed.runtime.json_files import Record

_GROUPS = ("settings", "options", "loader", "machine", "versions")
_ALWAYS_DIFFERENT = ("output_dir", "logging_dir", "run_name", "tensorboard_dir")


def differences(first: Record, second: Record) -> list[tuple[str, str, str]]:
    rows = []
    for group in _GROUPS:
        before, after = first.get(group, {}), second.get(group, {})
        rows += [
            (
                name if group in ("settings", "options") else f"{name} ({group})",
                str(before.get(name)),
                str(after.get(name)),
            )
            for name in {**before, **after}
            if before.get(name) != after.get(name) and name not in _ALWAYS_DIFFERENT
        ]
    return rows


def step_parts(first: Record, second: Record) -> list[tuple[str, str, str, str]]:
    rows = []
    for name in STEP_PARTS:
        before, after = first["mean_step"][name], second["mean_step"][name]
        if before or after:
            label = "whole step" if name == "wall_s" else name.removesuffix("_s").replace("_", " ")
            change = f"{'+' if after >= before else '-'}{seconds(abs(after - before))}"
            rows.append(
                (label, seconds(before), seconds(after), change + (f" ({after / before - 1:+.0%})" if before else ""))
            )
    return rows


def describe(first: Record, second: Record) -> list[str]:
    changed = [f"  {name}: {before} -> {after}" for name, before, after in differences(first, second)]
    parts = [
        f"  {label:12}{before:>9} -> {after:>9}  {change}" for label, before, after, change in step_parts(first, second)
    ]
    return ["Settings that differ", *(changed or ["  none"]), "A mean step", *(parts or ["  was not timed"])]

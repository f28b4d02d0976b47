"""Runs every rule, ranks the findings by cost, and gives the verdict."""

import dataclasses
from collections.abc import Iterator

from trainfeed.report.rules import data, hardware
from trainfeed.report.rules.evidence import LEAST_SHARE, Evidence, Finding
from trainfeed.report.rules.hardware import MEMORY_GROWTH
from trainfeed.rows.events import ASKED_FOR, NOT_TRAINED
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.json_files import Record

_LONG_MAP_S = 60
# The first wins in a run that has none of these times.
_BOTTLENECKS = {"update_s": "The model is", "generation_s": "Generation is", "rewards_s": "The rewards are"}
# The advice for these rests on times that other jobs stretch, so it would promise savings that do not come.
_NEED_FREE_CORES = ("data_bound", "prefetch", "slow_files")
_CORES_FIRST = "Free the cores first, and then read this report again. Until then, the times are not reliable."


def _pauses(seen: Evidence) -> Iterator[Finding]:
    for cause, part, noun in (("saves", "save_s", "save"), ("evaluations", "eval_s", "evaluation")):
        cost, number = seen.total(part), seen.digest.steady.counts[part]
        if number > 1 and seen.matters(cost):
            evidence = f"{count(number, noun)} in {count(seen.digest.steady.lines, 'step')} took {seconds(cost)}."
            title = f"{cause.capitalize()} are too frequent"
            yield seen.finding(cause, title, cost, [evidence], [f"To save time, {seen.advice_for(cause)}."])


def _long_map(seen: Evidence) -> Iterator[Finding]:
    cost = seen.number("phases", "dataset_map")
    # It is paid once, so it is weighed against the whole planned run.
    planned = (seen.digest.steady.mean("wall_s") or 0) * seen.number("plan", "total_steps")
    if cost < _LONG_MAP_S:
        return
    share = cost / (cost + planned)
    if share >= LEAST_SHARE:
        evidence = [f"It took {seconds(cost)} before the first step."]
        advice = [f"To shorten it, {seen.advice_for('map')}."]
        yield Finding("dataset_map", "Data preprocessing is slow", round(cost, 3), round(share, 4), evidence, advice)


def _lost_rows(seen: Evidence) -> Iterator[Finding]:
    """Yield the finding about lost rows. It counts one epoch, so that it matches that epoch's line in the ledger."""
    epoch, lost = seen.digest.lost_rows()
    if not lost:
        return
    evidence = [f"{rows:,} {group.action}: {group.reason}." for group, rows in lost.most_common()]
    for group, rows in seen.digest.rows.items():
        if group.split == TRAINING and group.reason in ASKED_FOR:
            evidence.append(f"The ledger also counts as dropped {count(rows, 'row')} {group.reason}.")
    actions = {action: sum(rows for group, rows in lost.items() if group.action == action) for action in NOT_TRAINED}
    title = f"{'Each epoch' if epoch is None else f'Epoch {epoch}'} misses {count(lost.total(), 'training row')}"
    if all(actions.values()):
        title += f": {actions['skipped']:,} skipped and {actions['dropped']:,} dropped"
    check = " `trainfeed check CONFIG` finds them before a run." if seen.has_config else ""
    yield seen.finding("rows_lost", title, 0, evidence, [f"rows.jsonl lists them.{check}"])


# Findings of the same cost keep this order.
_RULES = (
    *(data.data_findings, hardware.gpu_findings, _pauses, _long_map),
    *(hardware.memory_growth, hardware.swap, hardware.other_jobs, hardware.crowded_cores),
    *(_lost_rows, data.uneven_steps, data.long_rows, data.repeated_videos),
)


def find(seen: Evidence) -> list[Finding]:
    """Return all findings. One that would end the run comes first, and then those that cost the most time."""
    found = [finding for rule in _RULES for finding in rule(seen)]
    if seen.other_jobs_s:
        found = [
            dataclasses.replace(finding, advice=[_CORES_FIRST]) if finding.cause in _NEED_FREE_CORES else finding
            for finding in found
        ]
    found.sort(key=lambda finding: (finding.cause != MEMORY_GROWTH, -finding.share))
    return [*found, *data.tuning_findings(seen, found)]


def verdict(seen: Evidence, found: list[Finding]) -> Record:
    """Return the first finding that costs time, or else the part of the step that takes the most."""
    if not seen.run:
        return {"cause": "unknown", "text": "No training step ran here, so this report has only the rows."}
    if not seen.digest.steady.lines:
        return {"cause": "unknown", "text": "Too few steps were timed to say where the time goes."}
    if found and found[0].cause == MEMORY_GROWTH:
        return {"cause": MEMORY_GROWTH, "text": f"{found[0].title}, before the run ends."}
    if found and found[0].share >= LEAST_SHARE:
        first = found[0]
        about = "about " if first.estimated else ""
        return {"cause": first.cause, "text": f"{first.title}: {about}{first.share:.0%} of the time."}
    shares = {part: seen.share(seen.total(f"{part}_s")) for part in ("compute", "data_wait", "other")}
    if shares["compute"] < max(shares.values()):
        return {"cause": "unknown", "text": f"No main cause was found in {seconds(seen.wall_s)} of training."}
    names = ("generation", "rewards", "prepare", "forward", "backward", "optimizer")
    parts = [part for part in names if seen.total(f"{part}_s")]
    split = ", ".join(f"{part} {seen.share(seen.total(f'{part}_s')):.0%}" for part in parts)
    slowest = _BOTTLENECKS[max(_BOTTLENECKS, key=seen.total)]
    text = f"{slowest} the bottleneck: compute takes {shares['compute']:.0%} of the time"
    if split:
        text += f" ({split})"
    return {"cause": "compute", "text": f"{text}, and waiting for data {shares['data_wait']:.0%}."}

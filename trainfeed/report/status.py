"""Works out a run's status: whether it still runs, and for how much longer."""

import time

from trainfeed.monitor import process
from trainfeed.report.records import Summary
from trainfeed.report.rules.evidence import Evidence
from trainfeed.runtime.console import seconds
from trainfeed.runtime.json_files import Record

UNSURE = "running, or killed"
_SILENT_S = 120  # a run samples its resources every 5 s, even in a stall


def current(seen: Evidence) -> Record:
    """Return the run's status at this moment. Unlike run.json's, its "state" tells a running run from a killed one."""
    state, left_s = _state(seen), seen.left_s
    return {
        "state": state,
        "written": round(time.time(), 1),
        "left_s": round(left_s, 1) if left_s is not None and state != "finished" else None,
        "last_save": seen.digest.saves.last,  # a step
        "free_memory_gib": seen.digest.last_resources.get("memory_free_gib"),
    }


def _state(seen: Evidence) -> str:
    """Return the run's state. A killed run cannot record its end, and stays "running" in run.json."""
    status = seen.run.get("status", "running") if seen.run else "no training"
    if status != "running":
        return status
    is_alive = process.is_alive(seen.run["process"]) if "process" in seen.run else None
    if is_alive is None and seen.digest.last_resources.get("time"):
        is_alive = time.time() - seen.digest.latest_time < _SILENT_S
    if is_alive is None:
        return UNSURE
    return "running" if is_alive else "killed"


def describe(summary: Summary) -> str:
    """Return the status as text, such as "running, at step 40 of 100, with about 12 min left"."""
    standing, step, total = (
        summary["standing"],
        summary["totals"]["last_step"],
        summary.get("plan", {}).get("total_steps"),
    )
    text = standing["state"]
    if step:
        text += f", at step {step:,} of {total:,}" if total else f", at step {step:,}"
    if standing["left_s"]:
        text += f", with about {seconds(standing['left_s'])} left"
    return text

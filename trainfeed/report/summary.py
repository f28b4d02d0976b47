"""Builds summary.json from run.json and the logs. It holds everything that the report shows."""

import os
import re
import time
from dataclasses import asdict
from pathlib import Path

from trainfeed.errors import TrainfeedError
from trainfeed.monitor.facts import RUN_FILE, is_alive
from trainfeed.monitor.step_line import ROLLOUT_PARTS
from trainfeed.report.digest import PARTS, Digest
from trainfeed.report.rules import findings
from trainfeed.report.rules.evidence import Evidence
from trainfeed.report.tallies import Tally
from trainfeed.runtime import json_files, upgrade
from trainfeed.runtime.json_files import Record

Summary = Record  # the contents of summary.json: the fields of run.json, and those that `summarize` adds
STEP_PARTS = ("wall_s", *PARTS, "forward_s", "backward_s", "optimizer_s", "save_s", "eval_s")
_SHOWN_VIDEOS = 10
_SILENT_S = 120  # a run samples its resources every 5 s, even in a stall


def find_run(path: Path) -> Path:
    """Return a run's log folder, given it, a file in it, the output folder, or a folder of ms-swift's versions."""
    folders = [path.parent] if path.is_file() else [path / json_files.FOLDER, path]
    for folder in folders:
        if (folder / RUN_FILE).is_file():
            return folder
    versions = list(path.glob(f"v*/{json_files.FOLDER}/{RUN_FILE}"))
    if versions:
        return max(versions, key=lambda file: file.stat().st_mtime).parent
    # Without training there are only logs of rows. A user's data can have the same name, so the folder must be ours.
    for folder in (*folders, *sorted(path.glob(f"v*/{json_files.FOLDER}"), key=os.path.getmtime, reverse=True)):
        for place in (folder / json_files.EVALUATION_FOLDER, folder):
            if json_files.FOLDER in place.resolve().parts[-2:] and has_row_logs(place):
                return place
    raise TrainfeedError(f"{str(path)!r} holds no trainfeed run. Give the output_dir of a run that had trainfeed on.")


def has_row_logs(folder: Path) -> bool:
    """Return whether the folder has a log of rows or of splits."""
    return (folder / "splits.jsonl").is_file() or (folder / "rows.jsonl").is_file()


def load(folder: Path) -> Summary:
    """Read the logs in a folder, and return the run's summary."""
    run = upgrade.run_file(json_files.read(folder / RUN_FILE) or {})
    return summarize(run, Digest(folder).update())


def summarize(run: Record, digest: Digest) -> Summary:
    """Return the summary of a run, from its run.json and the digest of its logs."""
    seen = Evidence(run, digest)
    found = findings.find(seen)
    steady = digest.steady if digest.steady.lines else digest.all
    parts = (*STEP_PARTS, *(ROLLOUT_PARTS if steady.sums["update_s"] else ()))
    eval_curves = {name: digest.losses[key].points(spread_of="loss") for name, key in _eval_sets(digest).items()}
    return {
        "verdict": findings.verdict(seen, found),
        "findings": [asdict(finding) for finding in found],
        **run,
        "phases": _phases(run, digest),
        "standing": _current_status(seen),
        "totals": _totals(seen),
        "per_video": _per_video(digest),
        "least_free": _least_free(digest.resources),
        "marks": {name: marks.as_record() for name, marks in digest.marks.items()},
        "mean_step": {name: round(steady.sums[name] / max(steady.lines, 1), 5) for name in parts},
        "ranks": [
            {"rank": rank, "wait_s": round(wait_s, 3), "forward_s": round(digest.forwards.seconds[rank], 3)}
            for rank, wait_s in sorted(digest.waits.seconds.items())
        ],
        "resources": {
            name: {"mean": round(digest.resources.mean(name) or 0, 2), "peak": peak}
            for name, peak in digest.resources.peaks.items()
        },
        "slowest_videos": digest.slowest_videos(_SHOWN_VIDEOS),
        "rows": {
            "counts": [{**group._asdict(), "rows": rows} for group, rows in digest.rows.most_common()],
            "first": digest.row_lines,
        },
        "epochs": {
            "count": digest.epochs.lines,
            "totals": {name: round(rows) for name, rows in digest.epochs.sums.items() if rows or name != "fitted"},
            "last": [asdict(epoch) for epoch in digest.last_epochs],
        },
        "splits": dict(digest.splits),
        **digest.row_analysis.as_record({file: len(rows) for file, rows in digest.bad_rows.items()}),
        "series": {
            "steps": digest.step_series.points(),
            "resources": digest.resource_series.points(),
            "loss": digest.losses["loss"].points(spread_of="loss"),
            "eval_loss": digest.losses["eval_loss"].points(spread_of="loss"),
            "eval_sets": eval_curves,
        },
    }


def _current_status(seen: Evidence) -> Record:
    """Return the run's status at this moment. Unlike run.json's, its "state" tells a running run from a killed one."""
    state, left_s = _state(seen), seen.left_s
    return {
        "state": state,
        "written": round(time.time(), 1),
        "left_s": round(left_s, 1) if left_s is not None and state != "finished" else None,
        "last_save": seen.digest.marks["saves"].last,  # a step
        "free_memory_gib": seen.digest.last_resources.get("memory_free_gib"),
    }


def _state(seen: Evidence) -> str:
    """Return the run's state. A killed run cannot record its end, and stays "running" in run.json."""
    status = seen.run.get("status", "running") if seen.run else "no training"
    if status != "running":
        return status
    alive = is_alive(seen.run["process"]) if "process" in seen.run else None
    if alive is None and seen.digest.last_resources.get("time"):
        alive = time.time() - seen.digest.latest_time < _SILENT_S
    if alive is None:
        return "running, or killed"
    return "running" if alive else "killed"


def _eval_sets(digest: Digest) -> dict[str, str]:
    """Return the name of each set that is evaluated apart, with the name of its loss."""
    return {found[1]: key for key in digest.last_losses if (found := re.fullmatch("eval_(.+)_loss", key))}


def _phases(run: Record, digest: Digest) -> dict[str, float]:
    sums = digest.all.sums
    phases = {
        **run.get("phases", {}),
        "first_batch": digest.first_batch_s,
        "training": sums["wall_s"] - digest.first_batch_s - sums["eval_s"] - sums["save_s"],
        "evaluation": sums["eval_s"],
        "saving": sums["save_s"],
    }
    return {name: round(value, 3) for name, value in phases.items()}


def _totals(seen: Evidence) -> Record:
    digest = seen.digest
    sums, vision_share = digest.all.sums, digest.vision_share()
    wall = sums["wall_s"]
    return {
        "steps": digest.all.lines,
        "last_step": digest.last.get("step"),
        "epoch": digest.last.get("epoch"),
        **{name: round(sums[name], 3) for name in STEP_PARTS},
        "samples": round(sums["samples"]),
        "tokens": round(sums["tokens"]),
        "padded_tokens": round(sums["padded_tokens"]),
        "computed_tokens": round(sums["computed_tokens"]),
        "samples_per_s": round(sums["samples"] / wall, 3) if wall else None,
        "tokens_per_s": round(sums["tokens"] / wall, 1) if wall else None,
        "padding_share": round(1 - sums["tokens"] / sums["padded_tokens"], 4) if sums["padded_tokens"] else None,
        "vision_share": None if vision_share is None else round(vision_share, 4),
        "rank_wait_share": _rank_wait_share(seen),
        "loss": digest.last_losses.get("loss"),  # the last that was logged
        "eval_loss": digest.last_losses.get("eval_loss"),
        "eval_sets": {name: digest.last_losses[key] for name, key in _eval_sets(digest).items()},
        "video_reads": digest.reads.lines,
        "cache_hits": round(digest.reads.sums["cache_hit"]),
    }


def _rank_wait_share(seen: Evidence) -> float | None:
    """Return the share of the time spent waiting for other ranks' data and compute, or None with one rank."""
    if seen.number("machine", "ranks") < 2 or not seen.wall_s:
        return None
    return round(seen.share(seen.total("data_wait_s") - seen.total("data_wait_mean_s") + seen.idle_in_compute_s), 4)


def _per_video(digest: Digest) -> Record:
    """Return the least, mean and most frames and tokens of a video, as the model gets them."""
    steps, reads = digest.all, digest.reads

    def in_batches(name: str) -> Record:
        mean = round(steps.sums[name] / steps.sums["videos"], 1)
        return {"least": steps.lows[f"least_{name}"], "mean": mean, "most": steps.peaks[f"most_{name}"]}

    if steps.sums["videos"]:
        return {"frames": in_batches("video_frames"), "tokens": in_batches("video_tokens")}
    frames = reads.mean("frames")  # for models whose batches do not say, as the reader gave them
    if frames is None:
        return {"frames": None, "tokens": None}
    as_read = {"least": reads.lows["frames"], "mean": round(frames, 1), "most": reads.peaks["frames"]}
    return {"frames": as_read, "tokens": None}


def _least_free(resources: Tally) -> Record:
    """Return the least free memory and GPU memory on the first node, in GiB."""
    used, total = resources.peaks.get("gpu_memory_gib", 0), resources.peaks.get("gpu_total_gib")
    return {"memory": resources.lows.get("memory_free_gib"), "gpu_memory": round(total - used, 2) if total else None}

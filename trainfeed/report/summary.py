"""summary.json: everything that the report shows, from run.json and the logs."""

from pathlib import Path

from trainfeed.errors import TrainfeedError
from trainfeed.monitor.facts import RUN_FILE
from trainfeed.report import findings
from trainfeed.report.digest import PARTS, Digest
from trainfeed.report.evidence import Evidence
from trainfeed.runtime import json_files
from trainfeed.runtime.console import seconds
from trainfeed.runtime.json_files import Record

STEP_PARTS = ("wall_s", *PARTS, "forward_s", "backward_s", "optimizer_s", "save_s", "eval_s")
_SHOWN_VIDEOS = 10


def find_run(path: Path) -> Path:
    """Accepts an output folder, its trainfeed folder or a file in that, or a folder of ms-swift's versions."""
    for folder in (path / json_files.FOLDER, path, *([path.parent] if path.is_file() else [])):
        if (folder / RUN_FILE).is_file():
            return folder
    if versions := list(path.glob(f"v*/{json_files.FOLDER}/{RUN_FILE}")):
        return max(versions, key=lambda file: file.stat().st_mtime).parent
    raise TrainfeedError(f"{str(path)!r} holds no trainfeed run. Give the output_dir of a run that had trainfeed on.")


def load(folder: Path) -> Record:
    return summarize(json_files.read(folder / RUN_FILE) or {}, Digest(folder).update())


def summarize(run: Record, digest: Digest) -> Record:
    seen = Evidence(run, digest)
    found, sums, vision = findings.find(seen), digest.all.sums, digest.vision.sums
    wall, steady = sums["wall_s"], digest.steady if digest.steady.lines else digest.all
    training = wall - digest.first_batch_s - sums["eval_s"] - sums["save_s"]
    phases = {
        "first_batch": digest.first_batch_s,
        "training": training,
        "evaluation": sums["eval_s"],
        "saving": sums["save_s"],
    }
    return {
        "verdict": findings.verdict(seen, found),
        "findings": findings.as_records(found),
        **run,
        "phases": {name: round(value, 3) for name, value in {**run.get("phases", {}), **phases}.items()},
        "totals": {
            "steps": digest.all.lines,
            "last_step": digest.last.get("step"),
            "epoch": digest.last.get("epoch"),
            **{name: round(sums[name], 3) for name in (*STEP_PARTS, "samples", "tokens")},
            "samples_per_s": round(sums["samples"] / wall, 3) if wall else None,
            "tokens_per_s": round(sums["tokens"] / wall, 1) if wall else None,
            "padding_share": round(1 - sums["tokens"] / sums["padded_tokens"], 4) if sums["padded_tokens"] else None,
            "vision_share": round(vision["vision_forward_s"] / vision["forward_s"], 4) if vision["forward_s"] else None,
            "video_reads": digest.reads.lines,
            "cache_hits": digest.reads.sums["cache_hit"],
        },
        "mean_step": {name: round(steady.sums[name] / max(steady.lines, 1), 5) for name in STEP_PARTS},
        "ranks": [
            {"rank": rank, **{f"{part}_s": round(digest.by_rank[part][rank], 3) for part in ("wait", "forward")}}
            for rank in sorted(digest.by_rank["wait"])
        ],
        "resources": {
            name: {"mean": round(digest.resources.mean(name) or 0, 2), "peak": peak}
            for name, peak in digest.resources.peaks.items()
        },
        "slowest_videos": digest.slowest_videos(_SHOWN_VIDEOS),
        "rows": {
            "counts": [{"action": action, "reason": why, "rows": n} for (action, why), n in digest.rows.most_common()],
            "first": digest.row_lines,
        },
        "series": {"steps": digest.step_series.points(), "resources": digest.resource_series.points()},
    }


def describe(summary: Record, most: int | None = None) -> list[str]:
    """The verdict and the findings, for a terminal."""
    lines, step = [summary["verdict"]["text"]], summary["mean_step"]
    if step["wall_s"]:
        parts = f"{seconds(step['data_wait_s'])} waiting for data, {seconds(step['compute_s'])} computing"
        lines.append(f"A step takes {seconds(step['wall_s'])}: {parts}, {seconds(step['other_s'])} other.")
    for number, finding in enumerate(summary["findings"][:most], 1):
        cost = f" ({'about ' * finding['estimated']}{seconds(finding['cost_s'])})" if finding["cost_s"] else ""
        lines += [f"{number}. {finding['title']}{cost}", *(f"     {text}" for text in finding["evidence"])]
        lines += [f"  -> {text}" for text in finding["advice"]]
    return lines

"""Made-up logs of a run, for the rules and the page, which read nothing else."""

import itertools

from trainfeed.report import summary
from trainfeed.row_losses.store import RowLossWriter
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import json_files

START = 1_700_000_000.0


def step(number, wait=0.01, compute=2.0, **more):
    wall = wait + compute + more.get("save_s", 0)
    times = {"data_wait_s": wait, "data_wait_mean_s": wait, "compute_s": compute, "other_s": more.get("save_s", 0)}
    counts = {"samples": 8, "tokens": 32_000, "padded_tokens": 32_000}
    when = {"step": number, "epoch": None, "time": START + number * wall}
    return {**when, **times, "wall_s": wall, "forward_s": compute / 3, "build_s": 0.5, **counts, **more}


def read(name, decode_s=1.0, **more):
    about = {"codec": "h264", "duration_s": 300, "width": 1280, "height": 720, "frames": 16, "cache_hit": False}
    return {"video": name, **about, "open_s": 0.0, "decode_s": decode_s, "resize_s": 0.0, "fast_share": 0.1, **more}


def write(folder, logs, status="finished", framework="ms-swift", **facts):
    """`logs` has the lines of each file by its stem, and `facts` adds to the groups of run.json."""
    for name, lines in logs.items():
        json_files.JsonLinesLog(folder / f"{name}.jsonl").append(lines)
    run = {
        "model": {"device": "cuda", "attention": "flash_attention_2", "recomputation": "full"},
        "loader": {"workers": 4, "prefetch": 2},
        "plan": {"accumulation": 4, "total_steps": 100, "ranks": 1, "samples": 800},
        "machine": {"ranks": 1, "cores_per_rank": 14},
    }
    run.update({group: {**run.get(group, {}), **values} for group, values in facts.items()})
    json_files.write(folder / "run.json", {"framework": framework, "status": status, **run})
    return summary.load(folder)


def by_cause(result):
    return {finding["cause"]: " ".join(finding["evidence"] + finding["advice"]) for finding in result["findings"]}


def write_row_losses(folder, sources, rows, norms=None):
    """Store `RowLoss` entries as a run does. `sources` has the name and the size of each data set."""
    catalog = RowCatalog([DataSource(name, size) for name, size in sources.items()])
    writer = RowLossWriter(folder, catalog)
    for step, entries in itertools.groupby(rows, lambda row: row.step):
        writer.append(list(entries), {step: norms[step]} if norms else {})
    writer.flush()
    return writer

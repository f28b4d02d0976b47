"""`trainfeed check`: every row that training would lose or alter, and the plan."""

from typing import Any

import numpy as np

from trainfeed.commands.job import Job
from trainfeed.commands.survey import survey
from trainfeed.errors import TrainfeedError
from trainfeed.rows.ledger import line_of
from trainfeed.runtime.console import count, seconds
from trainfeed.runtime.json_files import FORMAT_VERSION, Record

_QUANTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def _spread(parts: list[Any]) -> Record | None:
    values = np.concatenate([[], *parts])
    return (
        {name: round(float(np.percentile(values, at)), 2) for name, at in _QUANTILES.items()} if len(values) else None
    )


def check(job: Job, ranks: int, deep: bool) -> Record:
    provenance, train = job.framework.provenance, job.datasets["train"]
    origins = provenance.origins(job.framework.samples(train).base, True)
    account = provenance.account(origins)
    notes, tokens, durations = list(provenance.notes), [], []
    for name, dataset in job.datasets.items():
        for seen in survey(
            job, name, range(len(dataset)), "train" if deep else "count", deep or job.from_disk, f"Checking {name}"
        ):
            notes += seen.notes
            tokens.append(np.array(seen.tokens, np.int32))
            durations.append(np.array(seen.seconds, np.float32))
    # A video's damage can be seen twice, with a better count the second time.
    distinct = {(note.row, note.action, note.reason, note.video): note for note in notes}.values()
    found = sorted(distinct, key=lambda note: note.row or 0)

    plan = job.plan(ranks)
    try:
        plan.check()
        refusal, described = None, plan.describe()
    except TrainfeedError as error:
        refusal, described = str(error), [str(error)]
    lost = {note.row for note in found if note.action in ("dropped", "skipped")}
    return {
        "format_version": FORMAT_VERSION,
        "ok": not lost and not refusal,
        "rows_in_files": account.in_files,
        "unusable_rows": len(lost),
        "rows": [{**line_of(origins.catalog, note), "text": origins.catalog.describe(note)} for note in found],
        "plan": {
            **({"refused": refusal} if refusal else plan.as_dict()),
            "text": account.describe(len(train)) + described,
        },
        "video_seconds": _spread(durations if any(map(len, durations)) else provenance.video_seconds),
        "tokens": _spread(tokens),
    }


def describe(result: Record) -> list[str]:
    lines = [f"{row['action']}: {row['text']}" for row in result["rows"]]
    lines += ["Plan", *(f"  {line}" for line in result["plan"]["text"])]
    for title, key, show in (
        ("Video length", "video_seconds", seconds),
        ("Tokens a sample", "tokens", "{:,.0f}".format),
    ):
        if result[key]:
            lines.append(f"{title}: " + ", ".join(f"{name} {show(value)}" for name, value in result[key].items()))
    unusable = result["unusable_rows"]
    return [*lines, f"{count(unusable, 'row')} would not be trained." if unusable else "Every row can be used."]
